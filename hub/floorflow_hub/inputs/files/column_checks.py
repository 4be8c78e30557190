"""Checks of the column roles against the unused columns in a text file's first rows."""

import numpy as np

from floorflow_common.array_types import Float64Array
from floorflow_common.errors import InputError
from floorflow_hub.core.arrays import argsort_by_key

from .table import SourceTable

OBSMAT_COLUMNS = "frame,id,x,z,y"  # Followed by the velocities vx, vz and vy. z and vz are zero.
MIN_STEP_COUNT = 5
MAX_HEIGHT_RANGE_METERS = 1.0


def estimate_obsmat_fps(table: SourceTable) -> float | None:
    """Return the frame rate at which an ETH or UCY obsmat's steps match its velocities, or None."""
    if not _is_obsmat(rows := table.read_head_values()):
        return None
    rows = rows[argsort_by_key(rows[:, 0])]
    rows = rows[argsort_by_key(rows[:, 1])]
    frame_steps, id_steps, x_steps, _, y_steps = np.diff(rows[:, :5], axis=0).T
    distances = np.hypot(x_steps, y_steps)
    speeds = np.hypot(rows[:-1, 5], rows[:-1, 7])
    is_step = (id_steps == 0) & (frame_steps > 0) & (distances > 0) & (speeds > 0.3)
    if is_step.sum() < MIN_STEP_COUNT:
        return None
    rates = (speeds * frame_steps)[is_step] / distances[is_step]
    low, median, high = np.quantile(rates, [0.25, 0.5, 0.75])
    return float(f"{median:.2g}") if high - low < 0.2 * median else None


def validate_floor_axes(table: SourceTable, bounds: Float64Array, meters_per_unit: float) -> None:
    """Raise InputError if y is constant in `bounds`, shape (2, 3), and z is the floor's axis."""
    if bounds[0, 2] != bounds[1, 2] or (z_index := table.columns.z_index) is None:
        return
    rows = table.read_head_values()
    z_values = rows[:, z_index : z_index + 1]
    z_values = z_values[np.isfinite(z_values)]
    if _is_obsmat(rows) and table.columns.column_indices["y"] == 3 and z_values.any():
        remedy = f"give --columns {OBSMAT_COLUMNS} for an obsmat"
    elif len(z_values) and np.ptp(z_values) * meters_per_unit > MAX_HEIGHT_RANGE_METERS:
        remedy = "name that column y with --columns, or give it a name other than z if y is right"
    else:
        return
    raise InputError(
        f"in {table.path}, y is {bounds[0, 2]:g} in every row, so it is the height, and column "
        f"{z_index + 1} is the floor's second axis; {remedy}"
    )


def _is_obsmat(rows: Float64Array) -> bool:
    """Return whether `rows` has the eight numeric columns of an obsmat, with zero z and vz."""
    return rows.shape[1] == 8 and bool(np.isfinite(rows).all()) and not rows[:, [3, 6]].any()
