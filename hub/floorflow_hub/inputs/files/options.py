"""User-supplied options for properties that a position file does not declare."""

import re
from dataclasses import dataclass
from typing import Literal

from floorflow_common.errors import InputError

LengthUnit = Literal["m", "cm", "mm", "ft"]
TimeUnit = Literal["s", "ms", "us", "ns"]
DateOrder = Literal["dmy", "mdy", "ymd"]
RepeatedHour = Literal["first", "second"]

MIN_FPS = 0.001
MAX_FPS = 10_000


@dataclass(frozen=True, kw_only=True)
class ParseOptions:
    """How to parse position files. Each field is the command-line option of the same name."""

    unit: LengthUnit | None = None
    fps: float | None = None
    columns: str | None = None  # Column names in order, separated by commas or spaces.
    time_unit: TimeUnit | None = None
    start: str | None = None  # The origin of numeric times and frame numbers.
    timezone: str = "UTC"  # For times without a UTC offset.
    date_order: DateOrder | None = None
    repeated_hour: RepeatedHour | None = None
    sheet: str | None = None  # Of a workbook.
    max_gap: float = 1800  # Seconds. A longer gap between rows is no-data.

    def __post_init__(self) -> None:
        if self.fps is not None and not MIN_FPS <= self.fps <= MAX_FPS:
            raise InputError(
                f"--fps is {self.fps:g}; give a frame rate from {MIN_FPS} to {MAX_FPS}, such as 25"
            )
        if not self.max_gap >= 1:
            raise InputError(f"--max-gap is {self.max_gap:g}; give one second or more")

    @property
    def column_names(self) -> list[str]:
        return re.split(r"\s*,\s*|\s+", self.columns.strip()) if self.columns else []
