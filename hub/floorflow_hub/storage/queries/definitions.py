"""The columns of each metric table, and the SQL that aggregates periods into time buckets."""

from dataclasses import dataclass, field
from typing import Literal

from floorflow_hub.analytics.counting.metrics import MAX_CENSORED_WAIT_FRACTION, MIN_QUEUE_COVERAGE
from floorflow_hub.core.settings import SiteSettings

from .small_samples import Sample

TableName = Literal["counts", "zones", "queues", "areas", "periods", "crowd"]
Column = tuple[type, str]  # The Python type, and the SQL aggregate over one bucket's rows.

# In the API and exports, whether a bucket has a period with other geometry than the one before.
GEOMETRY_CHANGED_COLUMN = "geometry_changed"
# In the API and exports, whether small samples are left out of a bucket's means, or make them null.
WITHHELD_COLUMN = "withheld"


@dataclass(frozen=True)
class TableDefinition:
    """The source rows and the columns of one metric table."""

    entity_type: Literal["line", "zone", "queue", "area"]
    source_sql: str  # The FROM and WHERE clauses that select the rows of the entity `:name`.
    columns: dict[str, Column]
    observed_seconds_sql: str = "coverage * period"  # For one source row.
    valence_columns: dict[str, Column] = field(default_factory=dict)
    samples: tuple[Sample, ...] = ()
    # Columns that follow `coverage`, so that those of version 1 keep their positions.
    appended_columns: tuple[str, ...] = ()
    is_revisable: bool = True  # Whether late frames revise its rows.

    def get_visible_columns(self, settings: SiteSettings) -> dict[str, Column]:
        """Return the columns, with the valence columns only if `behaviour.valence` is enabled."""
        return self.columns | (self.valence_columns if settings.behaviour.valence else {})


def _build_sum(column: str) -> Column:
    """Aggregate an integer column by summing it."""
    return int, f"sum([{column}])"


def _require_all(source_column: str, column: Column) -> Column:
    """Make an aggregate NULL if any period lacks `source_column`, since it would be biased."""
    return column[0], f"CASE count([{source_column}]) WHEN count(*) THEN {column[1]} END"


def _build_weighted_mean(column: str, weight: str) -> Column:
    """Aggregate a column by the weighted mean of its non-NULL values."""
    return float, f"sum({column} * {weight}) / sum({weight} * ({column} NOT NULL))"


def _build_single_value(column: str) -> Column:
    """Pass through a value that SQL cannot aggregate. NULL unless exactly one period has it."""
    return float, f"CASE count({column}) WHEN 1 THEN max({column}) END"


def _build_time_mean(column: str) -> Column:
    """Aggregate a column by its mean over the observed time. Periods may differ in length."""
    return float, f"sum({column} * coverage * period) / sum(coverage * period)"


# A period that late frames stored again after an edit is in two series. The fuller copy counts.
_IS_FULLEST_COPY_SQL = (
    "((SELECT count(*) FROM series WHERE area = :name) = 1 OR NOT EXISTS ("
    "SELECT 1 FROM series s CROSS JOIN periods p ON p.series = s.id"
    " WHERE s.area = :name AND s.period = series.period AND s.id != series.id"
    " AND p.start = periods.start AND (p.coverage, s.id) > (periods.coverage, series.id)))"
)
AREA_PERIODS_SQL = (
    f"series CROSS JOIN periods ON series = id WHERE area = :name AND {_IS_FULLEST_COPY_SQL}"
)
_OCCUPANCY_COLUMNS = {
    "people": _build_time_mean("people"),
    "peak": (int, "max(peak)"),
}
_DEPARTURE_COLUMNS = {"left": _build_sum("left"), "lost": _build_sum("lost")}
# Whether a period's waits are only lower bounds. Earlier versions stored `at_least` without the
# coverage condition.
_IS_PERIOD_CENSORED_SQL = f"(at_least OR coverage < {MIN_QUEUE_COVERAGE})"
# The same for a bucket.
_IS_CENSORED_SQL = (
    f"iif(sum(served), sum(served * {_IS_PERIOD_CENSORED_SQL})"
    f" > {MAX_CENSORED_WAIT_FRACTION} * sum(served), max({_IS_PERIOD_CENSORED_SQL}))"
)
# A mean number of people, times the period, is their total dwell, so it has a sample too. Version 1
# stored no peak for an area, but the mean over the whole period is a lower bound on it.
AREA_SAMPLE = Sample(
    ("people",),
    "coalesce(arrivals * iif(peak IS NULL, coverage, 1), 0)",
    "coalesce(peak, people * coverage, 0)",
)
_ZONE_VISIT_COUNT_SQL = "coalesce([left] + lost, 0)"
WAIT_SAMPLE = Sample(("mean_wait", "median_wait", "p95_wait", "within_target"), "served")

TABLE_DEFINITIONS: dict[TableName, TableDefinition] = {
    "counts": TableDefinition(
        "line",
        "lines WHERE name = :name",
        {"in": _build_sum("inward"), "out": _build_sum("outward")},
    ),
    "zones": TableDefinition(
        "zone",
        "zones WHERE name = :name",
        {
            **_OCCUPANCY_COLUMNS,
            "density": _build_time_mean("density"),
            # These are NULL in a period whose crowd was too dense for the frame rate.
            "speed": _require_all(
                "left", _build_weighted_mean("speed", "people * coverage * period")
            ),
            **{name: _require_all(name, column) for name, column in _DEPARTURE_COLUMNS.items()},
            "dwell": _require_all("left", _build_weighted_mean("dwell", "([left] + lost)")),
        },
        samples=(
            Sample(("people", "density", "speed"), _ZONE_VISIT_COUNT_SQL, "max(peak, people)"),
            Sample(("dwell",), _ZONE_VISIT_COUNT_SQL),
        ),
    ),
    "queues": TableDefinition(
        "queue",
        "queues WHERE name = :name",
        {
            **_OCCUPANCY_COLUMNS,
            "served": _build_sum("served"),
            **_DEPARTURE_COLUMNS,
            "mean_wait": (float, "sum(mean_wait * served) / sum(served)"),
            "median_wait": _build_single_value("median_wait"),
            "p95_wait": _build_single_value("p95_wait"),
            "within_target": _build_sum("within_target"),
            "at_least": (bool, f"json(iif({_IS_CENSORED_SQL}, 'true', 'false'))"),
            "predicted_wait": (float, "CASE count(*) WHEN 1 THEN predicted_wait END"),
        },
        samples=(Sample(("people",), "served + [left] + lost", "max(peak, people)"), WAIT_SAMPLE),
    ),
    "areas": TableDefinition(
        "area",
        AREA_PERIODS_SQL,
        {
            "people": _OCCUPANCY_COLUMNS["people"],
            "arrivals": _require_all("arrivals", (float, "sum(arrivals)")),
            "peak": _require_all("peak", _OCCUPANCY_COLUMNS["peak"]),
        },
        samples=(AREA_SAMPLE,),
        appended_columns=("peak",),
    ),
    "periods": TableDefinition(
        "area",
        "series CROSS JOIN periods ON periods.series = id LEFT JOIN labels USING (series, start)"
        f" WHERE area = :name AND {_IS_FULLEST_COPY_SQL}",
        {
            "status": (str, "iif(count(*), coalesce(status, 'unjudged'), 'no-data')"),
            "pattern": (int, "pattern"),
            "irregularity": (float, "irregularity"),
            "people": (float, f"iif(status IS 'no-data', NULL, {_OCCUPANCY_COLUMNS['people'][1]})"),
            "peak": (int, "iif(status IS 'no-data', NULL, max(peak))"),
        },
        samples=(AREA_SAMPLE,),
        appended_columns=("peak",),
    ),
    "crowd": TableDefinition(
        "area",
        "series CROSS JOIN crowd ON series = id WHERE area = :name AND tested = 0",
        {
            "people": _OCCUPANCY_COLUMNS["people"],
            "journeys": _build_sum("journeys"),
            "delay": _build_weighted_mean("delay", "journeys"),
            "detour": _build_weighted_mean("detour", "journeys"),
        },
        "coverage * length",
        {valence: (float, f"avg({valence})") for valence in ("positive", "normal", "negative")},
        samples=(Sample(("people",), "journeys", "people"),),
        is_revisable=False,
    ),
}
