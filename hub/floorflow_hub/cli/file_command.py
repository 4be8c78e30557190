"""The options that all commands which read position files share."""

from functools import cache
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand
from typer.main import get_command

from floorflow_common.cli import create_cli_app
from floorflow_common.imports import preload_sqlite_utils
from floorflow_hub.inputs.files.options import (
    DateOrder,
    LengthUnit,
    ParseOptions,
    RepeatedHour,
    TimeUnit,
)


def _declare_file_options(
    unit: Annotated[
        LengthUnit | None, Option("--unit", help="The unit of x and y.  [default: as stated, or m]")
    ] = None,
    fps: Annotated[
        float | None, Option("--fps", help="Frames per second, for frame numbers or floored times.")
    ] = None,
    columns: Annotated[
        str | None,
        Option("--columns", metavar="NAMES", help="Column names in order, as id,frame,x,y."),
    ] = None,
    max_gap: Annotated[
        float, Option("--max-gap", help="A gap of more seconds than this is no-data.")
    ] = ParseOptions.max_gap,
    start: Annotated[
        str | None, Option("--start", help="The time that numeric times and frames count from.")
    ] = None,
    timezone: Annotated[
        str | None, Option("--timezone", help="For display, and for local times.")
    ] = None,
    time_unit: Annotated[
        TimeUnit | None, Option("--time-unit", help="The unit of numeric times.")
    ] = None,
    date_order: Annotated[
        DateOrder | None, Option("--date-order", help="The order of dates such as 01/02/2026.")
    ] = None,
    repeated_hour: Annotated[
        RepeatedHour | None,
        Option(
            "--repeated-hour",
            help="Which occurrence of a local time is meant when the clocks go back.",
        ),
    ] = None,
    sheet: Annotated[
        str | None,
        Option("--sheet", metavar="NAME", help="The only sheet of a workbook to read."),
    ] = None,
) -> None:
    """Declare one option for each field of `ParseOptions`. Typer reads only the signature."""


@cache
def _build_file_options() -> list[Any]:
    """Return the parameter objects that Typer builds for `_declare_file_options`."""
    app = create_cli_app("")
    app.command()(_declare_file_options)
    return get_command(app).params


class FileCommand(TyperCommand):
    """A command that also takes the file options, and gets them as a dict in `context.obj`."""

    def __init__(self, name: str | None, *, params: list[Any], **options: Any) -> None:
        super().__init__(name, params=[*params, *_build_file_options()], **options)

    def invoke(self, context: Any) -> Any:
        """Move the file options from `context.params` to `context.obj`, and run the command."""
        context.obj = {
            option.name: context.params.pop(option.name) for option in _build_file_options()
        }
        preload_sqlite_utils()
        return super().invoke(context)
