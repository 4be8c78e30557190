"""The origin-destination table: the journey count and typical journey of each route."""

import msgspec
import numpy as np

from .journey_baseline import compute_journey_totals
from .model import BehaviourModel, InferenceModel
from .route_inference import MIN_ROUTE_JOURNEY_COUNT
from .statistics import LOG_RATIO_BINS, LOG_TOTAL_BINS
from .valence import VALENCES, Valence

EXCESS_QUANTILE = 0.9


class RouteMetrics(msgspec.Struct):
    """One route's metrics. A route with too few journeys has only its count and its label."""

    origin: str
    destination: str
    walkers: int
    seconds: float | None = None  # The median duration and path length, from door to door.
    metres: float | None = None
    # These two leave out queues, where waiting and winding are normal.
    delay: float | None = None  # The seconds that the 90th percentile of pace adds.
    detour: float | None = None  # The meters that the 90th percentile of tortuosity adds.
    label: Valence | None = None  # Set by an operator.
    # Whether `seconds` and `metres` leave out queues too, as in a model that version 1 stored.
    excludes_queues: bool = False


def compute_route_metrics(
    model: BehaviourModel, inference_model: InferenceModel
) -> dict[int, RouteMetrics]:
    """Return the metrics of each route with any journeys, by route index, the busiest first."""
    journey_counts = model.statistics.journey_counts
    entrance_names = model.layout.entrance_names
    mean_displacements = model.statistics.displacement_sums / journey_counts.clip(1)
    medians = inference_model.journey_baseline.route_medians
    upper_quantiles = LOG_RATIO_BINS.compute_quantile(
        model.statistics.final_ratio_counts, EXCESS_QUANTILE
    )
    median_totals = compute_journey_totals(medians, mean_displacements)
    # Vary one ratio at a time: pace for the delay, and tortuosity for the detour.
    excesses = [
        compute_journey_totals(np.where(is_varied, upper_quantiles, medians), mean_displacements)
        - median_totals
        for is_varied in np.eye(2)
    ]
    whole_counts = model.statistics.whole_total_counts
    whole_totals = np.exp(LOG_TOTAL_BINS.compute_quantile(whole_counts, 0.5))
    metrics_by_route = {}
    busiest_first = np.argsort(-journey_counts, kind="stable")
    for route in busiest_first[: np.count_nonzero(journey_counts)].tolist():
        origin, destination = divmod(route, len(entrance_names))
        metrics = metrics_by_route[route] = RouteMetrics(
            entrance_names[origin], entrance_names[destination], int(journey_counts[route])
        )
        if metrics.walkers >= MIN_ROUTE_JOURNEY_COUNT:
            metrics.excludes_queues = bool(whole_counts[route, 0].sum() < MIN_ROUTE_JOURNEY_COUNT)
            totals = median_totals if metrics.excludes_queues else whole_totals
            metrics.seconds, metrics.metres = totals[route].tolist()
            metrics.delay, metrics.detour = (
                max(0.0, float(excesses[i][route, i])) for i in range(2)
            )
        if (label := inference_model.route_valences[route]) >= 0:
            metrics.label = VALENCES[label]
    return metrics_by_route
