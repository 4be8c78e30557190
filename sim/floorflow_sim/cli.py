"""The `floorflow-demo` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

from floorflow_common.cli import create_cli_app, install_stop_handlers, run_cli_app
from floorflow_common.imports import preload_sqlite_utils

DEFAULT_OUTPUT_DIRECTORY = Path("floorflow-demo")

app = create_cli_app("")


@app.command("demo")
def start_demo(
    output_directory: Annotated[
        Path, Option("--out", help="For report.html and floorflow.db.")
    ] = DEFAULT_OUTPUT_DIRECTORY,
    port: Annotated[
        int, Option("--port", min=0, max=65535, help="Of the web side; 0 for any.")
    ] = 8720,
    serve: Annotated[
        bool, Option("--serve/--no-serve", help="Keep running, and print a link that logs in.")
    ] = True,
) -> None:
    """Run the whole system on a simulated airport checkpoint.

    Example: floorflow-demo --no-serve --out demo
    """
    preload_sqlite_utils()
    from .demo import run_demo

    run_demo(output_directory, port, serve, install_stop_handlers())


def main() -> None:
    """Run the `floorflow-demo` command line."""
    run_cli_app(app, "floorflow-demo")
