"""Storage of behaviour models, crowd metrics, motion anomalies and route labels."""

import json
from collections.abc import Iterable

import msgspec
import numpy as np

from floorflow_common.array_types import AnyArray, Float64Array
from floorflow_hub.analytics.behaviour.crowd_states import CrowdStateModel
from floorflow_hub.analytics.behaviour.layout import EndpointHistogram, ZoneLayout
from floorflow_hub.analytics.behaviour.model import BehaviourModel, InferenceModel
from floorflow_hub.analytics.behaviour.motion_anomalies import MotionAnomaly
from floorflow_hub.analytics.behaviour.statistics import BehaviourStatistics
from floorflow_hub.analytics.behaviour.timeline import CrowdMetrics, CrowdTimeline
from floorflow_hub.analytics.behaviour.valence import RouteLabel
from floorflow_hub.core.settings import SiteSettings

from .series import Series, compress_array, decompress_array


def save_model(
    series: Series,
    settings: SiteSettings,
    endpoints: EndpointHistogram,
    model: BehaviourModel | None,
) -> None:
    """Replace the stored endpoint histogram and model. Call it within a transaction.

    Rare counts, from which one person's path could be reconstructed, are suppressed.
    """
    arrays: dict[str, AnyArray] = {"ends": endpoints.cell_counts}
    if model:
        arrays |= _get_model_arrays(model)
    delete_model(series)
    settings_key = _build_settings_key(settings, series.area_name)
    series.upsert_rows(
        "models",
        [
            {"name": name, "basis": settings_key, **_encode_sparse_array(array)}
            for name, array in arrays.items()
        ],
    )


def _get_model_arrays(model: BehaviourModel) -> dict[str, Float64Array]:
    """Return the arrays to store, keyed by their row's `name` in the `models` table."""
    statistics = model.statistics.suppress_rare_counts()
    arrays = {
        "zones": model.layout.zones,
        "entrances": model.layout.entrances,
        "walkers": statistics.journey_counts,
        "reaches": statistics.displacement_sums,
        "turns": statistics.route_transitions,
        "all_turns": statistics.pooled_transitions,
        "entries": statistics.entry_moments,
        "rays": statistics.ray_fraction_sums,
        "stretches": statistics.final_ratio_counts,
        "stretches_so_far": statistics.partial_ratio_counts,
        "whole_totals": statistics.whole_total_counts,
        "outlook": statistics.outcome_counts,
        "speeds": statistics.speed_counts,
        "headings": statistics.heading_counts,
        "unrest": statistics.anomaly_score_counts,
        "products": statistics.normal_equations,
    }
    if model.state_model:
        arrays |= {
            "nodes": model.state_model.nodes,
            "sampled": model.state_model.training_seconds,
            "seconds": model.state_model.dwell_seconds,
            "changes": model.state_model.transition_counts,
            "outcomes": model.state_model.outcome_counts,
        }
    return arrays


def _build_model(arrays: dict[str, Float64Array]) -> BehaviourModel:
    """Build a model from the output of `_get_model_arrays`."""
    layout = ZoneLayout(zones=arrays["zones"], entrances=arrays["entrances"])
    statistics = BehaviourStatistics(
        journey_counts=arrays["walkers"],
        displacement_sums=arrays["reaches"],
        route_transitions=arrays["turns"],
        pooled_transitions=arrays["all_turns"],
        entry_moments=arrays["entries"],
        ray_fraction_sums=arrays["rays"],
        final_ratio_counts=arrays["stretches"],
        partial_ratio_counts=arrays["stretches_so_far"],
        whole_total_counts=arrays.get(
            "whole_totals", BehaviourStatistics.from_layout(layout).whole_total_counts
        ),
        outcome_counts=arrays["outlook"],
        speed_counts=arrays["speeds"],
        heading_counts=arrays["headings"],
        anomaly_score_counts=arrays["unrest"],
        normal_equations=arrays["products"],
    )
    if "nodes" not in arrays:
        return BehaviourModel(layout, statistics)
    state_model = CrowdStateModel(
        nodes=arrays["nodes"],
        training_seconds=arrays["sampled"],
        dwell_seconds=arrays["seconds"],
        transition_counts=arrays["changes"],
        outcome_counts=arrays["outcomes"],
    )
    return BehaviourModel(layout, statistics, state_model)


def has_model(series: Series) -> bool:
    """Return whether a model or an endpoint histogram is stored, with any settings."""
    return bool(series.select_rows("models", "1"))


def delete_model(series: Series) -> None:
    """Delete the stored model and endpoint histogram."""
    series.delete_rows("models", "1")


def load_model(
    series: Series, settings: SiteSettings
) -> tuple[EndpointHistogram, BehaviourModel | None]:
    """Return the stored endpoint histogram and model, ignoring any learned with other settings."""
    rows = series.select_rows(
        "models",
        "name, shape, places, numbers",
        "basis = ?",
        _build_settings_key(settings, series.area_name),
    )
    arrays = {name: _decode_sparse_array(*encoded) for name, *encoded in rows}
    endpoints = EndpointHistogram(arrays.get("ends"))
    return endpoints, _build_model(arrays) if "zones" in arrays else None


def load_inference_model(
    series: Series, settings: SiteSettings
) -> tuple[EndpointHistogram, BehaviourModel | None, InferenceModel | None]:
    """Return the results of `load_model`, and an inference model with the stored route labels."""
    endpoints, model = load_model(series, settings)
    return (
        endpoints,
        model,
        InferenceModel(model, settings.behaviour, load_route_labels(series)) if model else None,
    )


def save_timeline(series: Series, timeline: CrowdTimeline, *, is_test_set: bool = False) -> None:
    """Upsert the timeline's crowd metrics and motion anomalies."""
    for table, rows in (("crowd", timeline.metrics), ("crowd_alerts", timeline.anomalies)):
        records = msgspec.to_builtins(rows, enc_hook=np.generic.item)
        series.upsert_rows(table, [{**record, "tested": is_test_set} for record in records])


def clear_crowd_states(series: Series) -> None:
    """Set the stored crowd states to NULL, since their indices are invalid for a retrained SOM."""
    series.database.execute(
        "UPDATE crowd SET state = NULL WHERE series = ? AND state IS NOT NULL", [series.id]
    )


def load_timeline(series: Series, since: float, *, is_test_set: bool = False) -> CrowdTimeline:
    """Return the crowd metrics and motion anomalies that start at or after `since`."""

    def load_structs[T: msgspec.Struct](table: str, struct_type: type[T]) -> list[T]:
        """Return the matching rows of `table`, whose columns are the struct's encoded fields."""
        columns = ", ".join(struct_type.__struct_encode_fields__)
        rows = series.select_rows(table, columns, "tested = ? AND start >= ?", is_test_set, since)
        return [struct_type(*row) for row in rows]

    return CrowdTimeline(
        load_structs("crowd", CrowdMetrics), load_structs("crowd_alerts", MotionAnomaly)
    )


def save_route_labels(series: Series, labels: Iterable[RouteLabel]) -> None:
    """Replace the operator's route labels."""
    series.delete_rows("route_labels", "1")
    rows = [{"number": i, "label": json.dumps(label)} for i, label in enumerate(labels)]
    series.upsert_rows("route_labels", rows)


def load_route_labels(series: Series) -> list[RouteLabel]:
    """Return the operator's route labels, in the order in which they were saved."""
    return [
        msgspec.json.decode(text, type=RouteLabel)
        for (text,) in series.select_rows("route_labels", "label")
    ]


def _build_settings_key(settings: SiteSettings, area_name: str) -> str:
    """Serialize the settings that a model depends on: SOM shape, area outline, queue outlines."""
    outlines = [area.outline for area in settings.area if area.name == area_name]
    outlines += [queue.outline for queue in settings.queue]
    som_shape = [settings.behaviour.rows, settings.behaviour.columns]
    return json.dumps([som_shape, *(np.array(outline, float).tolist() for outline in outlines)])


def _encode_sparse_array(array: AnyArray) -> dict[str, object]:
    """Return the `models` columns for `array`: shape, delta-encoded flat indices, and nonzeros."""
    indices = np.flatnonzero(array)
    return {
        "shape": json.dumps(array.shape),
        "places": compress_array(np.diff(indices, prepend=0), "<u4"),
        "numbers": compress_array(array.ravel()[indices], "<f8"),
    }


def _decode_sparse_array(shape: str, index_deltas: bytes, values: bytes) -> Float64Array:
    """Rebuild a dense array from the columns of `_encode_sparse_array`."""
    array = np.zeros(json.loads(shape))
    array.flat[decompress_array(index_deltas, "<u4").cumsum()] = decompress_array(values, "<f8")
    return array
