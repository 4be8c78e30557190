"""`discover`, the public entry point for both discovery methods."""

from typing import Literal, get_args

from numpy.typing import ArrayLike

from floorflow_common.errors import InputError

from .default_method import PatternModel
from .findings import Findings
from .occupancy_matrix import OccupancyMatrix, validate_cell_centers
from .paper_method import PaperModel

DiscoveryMethod = Literal["default", "paper"]


def discover(
    maps: ArrayLike,
    *,
    coverage: ArrayLike | None = None,
    times: ArrayLike | None = None,
    centres: ArrayLike | None = None,
    method: DiscoveryMethod = "default",
    p: float = 0.5,
    gamma: int | None = None,
    nsi: float = 0.93,
) -> Findings:
    """Label each period with a recurring pattern, or as rare, quiet or without data.

    `maps`, `coverage` and `times` are as for `self_expression`. `centres` has shape (cells, 2)
    and holds each cell's (x, y) in meters. With it, a small gathering is detected even on a large
    and busy floor.

    The default method has no parameters. `method="paper"` is the paper's Algorithm 1, with its
    `p`, `gamma` and `nsi` threshold.
    """
    occupancy = OccupancyMatrix.from_maps(maps, coverage, times)
    if method not in get_args(DiscoveryMethod):
        raise InputError(f"method must be 'default' or 'paper'; got {method!r}")
    if not len(occupancy):
        return Findings.create_empty(0)
    if method == "paper":
        return PaperModel(occupancy, p, gamma, nsi).findings
    return PatternModel(
        occupancy, validate_cell_centers(centres, occupancy.values.shape[1])
    ).findings
