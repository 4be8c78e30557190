"""The floorflow-edge command line. Commands import their modules lazily, to keep --help fast."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from floorflow_common import settings_file
from floorflow_common.cli import create_cli_app, install_stop_handlers, run_cli_app
from floorflow_common.errors import InputError
from floorflow_common.imports import preload_sqlite_utils

from .settings import ExecutionProvider, MountSettings, load_node_settings

app = create_cli_app(
    "A floorflow node: depth frames in, floor centroids out.\n\n"
    "Example: floorflow-edge detect walk.db3 --out people.csv"
)
ConfigOption = Annotated[Path, typer.Option("--config", help="The node's settings.")]


@app.command("run")
def run_service(
    config_path: ConfigOption = Path("node.toml"),
    wait_for_cameras: Annotated[
        bool, typer.Option("--wait", help="Go on even if no camera works yet.")
    ] = False,
) -> None:
    """Watch the cameras and send centroids to the hub.

    Example: floorflow-edge run --config node.toml
    """
    preload_sqlite_utils()
    from .service.main_loop import run_node

    run_node(
        load_node_settings(config_path),
        config_path.parent,
        install_stop_handlers(),
        wait_for_cameras=wait_for_cameras,
    )


@app.command("doctor")
def run_doctor(config_path: ConfigOption = Path("node.toml")) -> None:
    """Check this node, and say how to mend what fails. It exits with status 1 if anything does.

    Example: floorflow-edge doctor --config node.toml
    """
    from floorflow_common.diagnostics import print_results_and_exit

    from .service.diagnostics import run_diagnostics

    logging.getLogger("floorflow").setLevel(logging.ERROR)
    print_results_and_exit(run_diagnostics(load_node_settings(config_path), config_path.parent))


@app.command("enroll")
def run_enrollment(
    hub_address: Annotated[str, typer.Option("--hub", help="The hub's address.")],
    code: Annotated[
        str, typer.Option("--code", help="From the dashboard, or floorflow-hub invite.")
    ],
    sources: Annotated[
        list[str] | None,
        typer.Option("--source", help="Once for each camera.  [default: realsense]"),
    ] = None,
    board_path: Annotated[
        Path | None, typer.Option("--board", help="A profile from firmware/boards.")
    ] = None,
    config_path: ConfigOption = Path("node.toml"),
) -> None:
    """Join a hub's site, and make this node's key and settings.

    Example: floorflow-edge enroll --hub tcp://hub.local:5720 --code CODE
    """
    from .service.enrollment import enroll_node

    node_name = enroll_node(config_path, hub_address, code, sources or (), board_path)
    print(f"Enrolled as {node_name}. Once the node runs, place its camera in the hub's dashboard.")


@app.command("detect")
def run_detection(
    source: Annotated[
        Path, typer.Argument(metavar="source", help="A .db3 or .bag, a PNG, or a folder of PNGs.")
    ],
    output_path: Annotated[Path, typer.Option("--out", help="The CSV to write: frame,x,y,score.")],
    intrinsics_text: Annotated[
        str | None,
        typer.Option("--intrinsics", metavar="FX,FY,CX,CY", help="In pixels; needed for PNGs."),
    ] = None,
    height: Annotated[
        float | None,
        typer.Option("--height", help="Metres. With --tilt, the floor is not searched for."),
    ] = None,
    tilt: Annotated[
        float | None, typer.Option("--tilt", help="Degrees down from the horizontal.")
    ] = None,
    roll: Annotated[
        float | None, typer.Option("--roll", help="Degrees; the right side dips.")
    ] = None,
    model: Annotated[str, typer.Option("--model", help="net, trees, or an ONNX file.")] = "net",
    provider: Annotated[
        ExecutionProvider, typer.Option("--provider", help="What runs the model.")
    ] = "cpu",
) -> None:
    """Find the floor, then the people in every frame.

    PNGs are 16-bit, in millimetres. x and y are metres on the floor, from below the camera.

    Example: floorflow-edge detect frames/ --out people.csv --intrinsics 425,425,424,240
    """
    from .detect_command import parse_intrinsics, write_detections
    from .vision.detection.detector import PersonDetector

    if output_path.is_dir():
        raise InputError(f"--out {output_path} is a directory; specify a file such as people.csv")
    mount_values = {"height": height, "tilt": tilt, "roll": roll}
    mount_values = {name: value for name, value in mount_values.items() if value is not None}
    mount = settings_file.parse_settings(mount_values, MountSettings) if mount_values else None
    intrinsics = parse_intrinsics(intrinsics_text)
    detector = PersonDetector(model, provider)
    frame_count, detection_count, floor = write_detections(
        source, intrinsics, mount, detector, output_path
    )
    print(f"The camera is {floor}. The model ran on {detector.model.provider}.")
    print(f"{detection_count} detections in {frame_count} frames: {output_path}")


def main() -> None:
    """Run floorflow-edge with the arguments in `sys.argv`."""
    run_cli_app(app, "floorflow-edge")
