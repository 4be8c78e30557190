"""Synthetic people on a 12 m by 6 m floor, as a pure function of time."""

import math

START_TIME = 1740988800  # 2025-03-03T08:00:00Z
CAMERA_POSITIONS = {"west": (3, 3), "east": (9, 3)}
VIEW_RADIUS = 3.25  # Metres from a camera to each edge of its square view.


def get_people(seconds):
    """Return (id, x, y) for each person present `seconds` after START_TIME."""
    people = []
    # A queue along y = 1, in which a wait lasts over two minutes.
    for index in range(int(seconds // 20) - 10, int(seconds // 20) + 1):
        age = seconds - 20 * index
        queue_speed = 0.045 + 0.002 * math.sin(index)
        people.append((100_000 + index, max(12 - 1.2 * age, 8 - queue_speed * age), 1))
    # Walkers in both directions, who change corridor every 20 minutes.
    for index in range(int(seconds // 4) - 4, int(seconds // 4) + 1):
        distance = (1.2 + 0.2 * math.sin(3 * index)) * (seconds - 4 * index)
        y = 5.2 if index // 300 % 2 else 2.8
        x, y = (distance, y - 0.3) if index % 2 else (12 - distance, y + 0.3)
        people.append((10_000 + index, x, y + 0.1 * math.sin(index + x)))
    # One rare event: a standing crowd.
    if 3000 <= seconds < 3240:
        people += [(index, 1 + 0.7 * index, 4) for index in range(15)]
    return [(person_id, x, y) for person_id, x, y in people if 0 < x < 12]


def get_camera_points(camera, seconds):
    """Return the (x, y) that `camera` sees, in millimetres in its own floor frame."""
    camera_x, camera_y = CAMERA_POSITIONS[camera]
    return sorted(
        (round(1000 * (x - camera_x)), round(1000 * (y - camera_y)))
        for _, x, y in get_people(seconds)
        if abs(x - camera_x) < VIEW_RADIUS
    )


def write_positions(path, first_second, last_second):
    """Write a CSV file with one row for each person in each second."""
    rows = [
        f"{START_TIME + second},{person_id},{x:.3f},{y:.3f}\n"
        for second in range(first_second, last_second)
        for person_id, x, y in get_people(second)
    ]
    path.write_text("time,id,x,y\n" + "".join(rows))
