"""The expiry of maps that rest on fewer than five people, and the alerts that describe them."""

from sqlite_utils import Database

_SIZE_SQL = (
    "max(coalesce(arrivals * iif(peak IS NULL, coverage, 1), 0),"
    " coalesce(peak, people * coverage, 0))"
)
_IS_SMALL_SQL = f"({_SIZE_SQL} > 0 AND {_SIZE_SQL} <= 4)"


def migrate_schema(database: Database) -> None:
    """Index those maps, and replace the text of each rare alert that may describe one.

    An alert does not record its event, which ended at most 30 minutes or 3 periods before it.
    """
    database.execute(
        "CREATE INDEX periods_small_maps ON periods (series, start)"
        f" WHERE occupied IS NOT NULL AND {_IS_SMALL_SQL}"
    )
    database.execute(
        "UPDATE alerts SET text = ? WHERE kind = 'rare' AND EXISTS (SELECT 1 FROM series"
        " CROSS JOIN periods ON series = series.id WHERE area = place AND periods.start"
        f" BETWEEN alerts.start - 1800 - 4 * period AND alerts.start AND {_IS_SMALL_SQL})",
        ["Unusual use of the floor by fewer than five people; the details are withheld"],
    )
