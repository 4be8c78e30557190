"""SVG geometry of the report's time charts, in pixels with the y axis pointing down."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from zoneinfo import ZoneInfo

import numpy as np

from floorflow_common.array_types import Float64Array, Int64Array, StrArray
from floorflow_hub.core.timestamps import SECONDS_PER_DAY

CHART_WIDTH_PIXELS = 1000
CHART_HEIGHT_PIXELS = 150
MAX_BAR_COUNT = 1000
MIN_BAR_HEIGHT_PIXELS = 1.5  # Distinguishes zero from no data.
MAX_GAP_FRACTION = 0.02  # One gap's width, relative to all the bars.
MAX_FULL_WIDTH_GAP_COUNT = 5  # More gaps than this divide the same total width.
MAX_TIME_TICK_COUNT = 13  # Approximate.
TICK_INTERVALS_SECONDS = 60 * np.array(
    [1, 5, 10, 30, 60, 120, 180, 360, 720, 1440, 2880, 10080, 43200]
)


@dataclass(frozen=True)
class BarChart:
    """The bars and the y axis of one chart."""

    bar_paths: dict[str, str]  # An SVG path for each category.
    y_ticks: list[tuple[float, str]]  # (y, label)
    max_value: float

    def compute_y(self, value: float) -> float:
        """Return the y coordinate of `value`."""
        return round(CHART_HEIGHT_PIXELS * (1 - value / self.max_value), 1)


class TimeAxis:
    """An x axis on which periods are adjacent and long gaps in the data are shortened.

    `gaps` holds (x, width) pairs, and `ticks` holds (x, label) pairs. `has_grouped_bars` is
    whether a bar can stand for several periods.
    """

    def __init__(self, start_times: Int64Array, period_seconds: int, timezone: ZoneInfo) -> None:
        missing_counts = np.diff(start_times, prepend=start_times[0]) // period_seconds - 1
        follows_gap = missing_counts > 0
        max_gap_periods = max(
            1.0,
            MAX_GAP_FRACTION
            * len(start_times)
            * min(1, MAX_FULL_WIDTH_GAP_COUNT / max(follows_gap.sum(), 1)),
        )
        gap_periods = np.minimum(missing_counts, max_gap_periods) * follows_gap
        self._period_width = CHART_WIDTH_PIXELS / (len(start_times) + gap_periods.sum())
        self._left_edges = (np.arange(len(start_times)) + gap_periods.cumsum()) * self._period_width
        gap_widths = gap_periods * self._period_width
        self.gaps = (
            np.column_stack([self._left_edges - gap_widths, gap_widths])[follows_gap]
            .round(1)
            .tolist()
        )
        self.has_grouped_bars = len(start_times) > MAX_BAR_COUNT
        self.ticks = self._compute_ticks(start_times, period_seconds, timezone)

    def build_bar_chart(
        self, values: Float64Array, categories: StrArray, min_axis_limit: float = 0
    ) -> BarChart:
        """Return a chart with a bar for each period. A NaN value has a bar of zero height.

        Beyond MAX_BAR_COUNT periods, each bar shows the maximum of a group of periods.
        """
        is_known = ~np.isnan(values)
        values = np.nan_to_num(values)
        max_value = max(values.max(), min_axis_limit, 1e-6)
        tick_step = _round_up_tick_step(max_value / 4)
        axis_limit = tick_step * np.ceil(max_value / tick_step)
        bar_paths: dict[str, list[str]] = {}
        for indices, x, width in self._iter_bars():
            tallest = indices[values[indices].argmax()]
            height = (
                max(CHART_HEIGHT_PIXELS * values[tallest] / axis_limit, MIN_BAR_HEIGHT_PIXELS)
                * is_known[tallest]
            )
            bar_paths.setdefault(str(categories[tallest]), []).append(
                f"M{x:.2f} {CHART_HEIGHT_PIXELS}v-{height:.1f}h{width:.2f}V{CHART_HEIGHT_PIXELS}z"
            )
        return BarChart(
            {category: "".join(paths) for category, paths in bar_paths.items()},
            [
                (CHART_HEIGHT_PIXELS * (1 - tick / axis_limit), f"{tick:,g}")
                for tick in np.arange(0, axis_limit + tick_step / 2, tick_step)
            ],
            axis_limit,
        )

    def build_stacked_chart(self, fractions: Mapping[str, Float64Array]) -> BarChart:
        """Return a 100% stacked chart. Each period's `fractions` sum to 1, or are all NaN.

        Beyond MAX_BAR_COUNT periods, each bar shows the mean of a group of periods.
        """
        matrix = np.column_stack(list(fractions.values()))
        bar_paths = dict.fromkeys(fractions, "")
        for indices, x, width in self._iter_bars():
            known_rows = matrix[indices][~np.isnan(matrix[indices, 0])]
            if not len(known_rows):
                continue
            y = 0.0
            for category, height in zip(
                fractions, CHART_HEIGHT_PIXELS * known_rows.mean(axis=0), strict=True
            ):
                bar_paths[category] += f"M{x:.2f} {y:.1f}v{height:.1f}h{width:.2f}V{y:.1f}z"
                y += height
        return BarChart(
            bar_paths, [(CHART_HEIGHT_PIXELS * (1 - i / 4), f"{25 * i}") for i in range(5)], 1
        )

    def _iter_bars(self) -> Iterator[tuple[Int64Array, float, float]]:
        """Yield the period indices, x and width of each of at most MAX_BAR_COUNT bars."""
        period_count = len(self._left_edges)
        for indices in np.array_split(np.arange(period_count), min(MAX_BAR_COUNT, period_count)):
            yield indices, self._left_edges[indices[0]], self._period_width * len(indices)

    def _compute_ticks(
        self, start_times: Int64Array, period_seconds: int, timezone: ZoneInfo
    ) -> list[tuple[float, str]]:
        """Return ticks at round local times. A label includes the date if that has changed."""
        interval_index = np.searchsorted(
            TICK_INTERVALS_SECONDS, len(start_times) * period_seconds / MAX_TIME_TICK_COUNT
        )
        interval = TICK_INTERVALS_SECONDS[min(interval_index, len(TICK_INTERVALS_SECONDS) - 1)]
        utc_offset = datetime.fromtimestamp(start_times[0], timezone).utcoffset()
        bins = (start_times + (utc_offset.total_seconds() if utc_offset else 0)) // interval
        ticks: list[tuple[float, str]] = []
        previous_date = None
        for i in np.flatnonzero(np.diff(bins, prepend=-np.inf)):
            local_time = datetime.fromtimestamp(start_times[i], timezone)
            # Avoid overlapping the previous label: 7 pixels per character, and a margin of 6.
            if not ticks or self._left_edges[i] - ticks[-1][0] > 7 * len(ticks[-1][1]) + 6:
                date = f"{local_time.day} {local_time:%b}"
                if interval >= SECONDS_PER_DAY or (local_time.hour, local_time.minute) == (0, 0):
                    label = date
                elif date == previous_date:
                    label = f"{local_time:%H:%M}"
                else:
                    label = f"{date} {local_time:%H:%M}"
                ticks.append((round(self._left_edges[i], 1), label))
                previous_date = date
        return ticks


def _round_up_tick_step(min_step: float) -> float:
    """Round `min_step` up to 1, 2 or 5 times a power of ten."""
    power = 10 ** np.floor(np.log10(min_step))
    return float(next(factor * power for factor in (1, 2, 5, 10) if factor * power >= min_step))
