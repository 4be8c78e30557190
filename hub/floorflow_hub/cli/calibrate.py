"""`floorflow-hub calibrate`: has the running hub record tracks and estimate the cameras' poses."""

import sys
import time
from pathlib import Path

from floorflow_common.cli import install_stop_handlers
from floorflow_common.errors import InputError
from floorflow_hub.web import client

POLL_INTERVAL_SECONDS = 0.25


def run_calibration(data_directory: Path, seconds: int) -> None:
    """Start a calibration, wait for it, and print the result. SIGINT or SIGTERM cancels it."""
    client.call_api(data_directory, "POST", "/calibration", {"seconds": seconds})
    if sys.stderr.isatty():
        print(
            f"Watching for {seconds} seconds. Walk in curves where views overlap.", file=sys.stderr
        )
    stop_event = install_stop_handlers()
    while True:
        status = client.call_api(data_directory, "GET", "/calibration")
        if status["run"]["state"] == "done":
            break
        if status["run"]["state"] in ("idle", "failed"):
            raise InputError(status["run"]["problem"] or "the calibration was cancelled")
        if stop_event.is_set():
            client.call_api(data_directory, "DELETE", "/calibration")
        time.sleep(POLL_INTERVAL_SECONDS)
    calibration = status["in_use"]
    for camera_id, (x, y, heading) in calibration["poses"].items():
        print(f"{camera_id}: x = {x:.2f}, y = {y:.2f}, heading = {heading:.1f}")
    for pair in calibration["residuals"]:
        print(
            f"{' and '.join(pair['cameras'])}: residual {100 * pair['metres']:.1f} cm, "
            f"scatter {100 * pair['scatter']:.0f} cm over {pair['sightings']} sightings"
        )
    for advice in calibration["advice"]:
        print(f"Not placed this time: {advice}")
