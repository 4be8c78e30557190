"""The `detect` command: write the detections in a recording or in PNG files to a CSV file."""

import csv
from itertools import chain
from pathlib import Path

from floorflow_common.csv_escape import escape_csv_formula
from floorflow_common.errors import InputError
from floorflow_common.filesystem import stage_files
from floorflow_common.progress import show_progress

from .settings import MountSettings
from .sources import read_file_frames
from .sources.frame import Intrinsics
from .vision.detection.detector import PersonDetector
from .vision.floor.estimation import FloorReestimator, read_startup_frames, resolve_floor_plane
from .vision.floor.plane import FloorPlane


def parse_intrinsics(text: str | None) -> Intrinsics | None:
    """Parse the value of `--intrinsics`, which is FX,FY,CX,CY in pixels."""
    if text is None:
        return None
    try:
        fx, fy, cx, cy = map(float, text.split(","))
    except ValueError:
        fx = fy = cx = cy = 0
    if not all(1 < value < 1e5 for value in (fx, fy, cx, cy)):
        raise InputError(f"--intrinsics {text!r} is not FX,FY,CX,CY in pixels, as 425,425,424,240")
    return Intrinsics(fx, fy, cx, cy)


def write_detections(
    source_path: Path,
    intrinsics: Intrinsics | None,
    mount: MountSettings | None,
    detector: PersonDetector,
    output_path: Path,
) -> tuple[int, int, FloorPlane]:
    """Write one CSV row per detection. Return the frame count, detection count and last floor."""
    for input_path in (source_path, detector.model.path):
        if output_path.resolve() == input_path.resolve():
            raise InputError(f"--out would overwrite {input_path}; specify another path")
    frames = read_file_frames(source_path, intrinsics)
    startup_frames = read_startup_frames(frames)
    reestimator = FloorReestimator(resolve_floor_plane(startup_frames, mount))
    frame_count = detection_count = 0
    with (
        show_progress("Finding people") as report_progress,
        stage_files(output_path.parent) as staging_directory,
        (staging_directory / output_path.name).open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["frame", "x", "y", "score"])
        for frame_count, frame in enumerate(chain(startup_frames, frames), start=1):
            if frame_count > len(startup_frames):
                reestimator.update_estimate(frame)
            detections = detector.detect_people(frame, reestimator.floor)
            writer.writerows(
                [escape_csv_formula(frame.name), *row] for row in detections.round(3).tolist()
            )
            detection_count += len(detections)
            report_progress(frame.share_read)
    return frame_count, detection_count, reestimator.floor
