"""The Prometheus exposition. An unknown value has no sample, rather than a zero."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from floorflow_common.protocol import FAULT_MESSAGES
from floorflow_hub.inputs.nodes.health import CameraHealth
from floorflow_hub.pipeline.snapshot import LiveSnapshot
from floorflow_hub.storage.alerts import Alert, AlertType

from .status import HubStatus


def render_metrics(
    snapshot: LiveSnapshot, open_alerts: Sequence[Alert], status: HubStatus
) -> bytes:
    """Return all metrics in the Prometheus text format."""
    return generate_latest(
        _StaticCollector(
            [
                *_iter_live_metrics(snapshot, open_alerts),
                *_iter_camera_metrics(status),
                *_iter_hub_metrics(status),
            ]
        )
    )


@dataclass
class _StaticCollector(Collector):
    """Adapts a list of metric families to `generate_latest`."""

    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _iter_live_metrics(snapshot: LiveSnapshot, open_alerts: Sequence[Alert]) -> Iterator[Metric]:
    """Yield the families for areas, zones, queues, lines and open alerts."""
    occupancies = {
        (entity_type, name): occupancy
        for entity_type, by_name in snapshot.get_occupancies().items()
        for name, occupancy in by_name.items()
    }
    people = {key: occupancy.people for key, occupancy in occupancies.items()}
    coverage = {key: occupancy.coverage for key, occupancy in occupancies.items()}
    coverage |= {("line", name): line.coverage for name, line in snapshot.lines.items()}
    density = {("zone", name): zone.density for name, zone in snapshot.zones.items()}
    waits = {("queue", name): queue.predicted_wait for name, queue in snapshot.queues.items()}
    yield _build_family("people", "Present now.", "kind name", people)
    yield _build_family("coverage_ratio", "The share watched now.", "kind name", coverage)
    yield _build_family("density", "People a square metre.", "kind name", density)
    yield _build_family("wait_seconds", "For someone who joins now.", "kind name", waits)
    crossings = {
        (name, direction): count
        for name, line in snapshot.lines.items()
        for direction, count in (("in", line.today_in), ("out", line.today_out))
    }
    yield _build_family(
        "crossings_today", "Since the site's midnight.", "line direction", crossings
    )
    alert_counts = Counter(alert.kind for alert in open_alerts)
    yield _build_family(
        "open_alerts",
        "Alerts that are open.",
        "kind",
        {alert_type: alert_counts[alert_type] for alert_type in get_args(AlertType)},
    )


def _iter_camera_metrics(status: HubStatus) -> Iterator[Metric]:
    """Yield the families for the health of cameras and nodes."""

    def build_camera_family(
        name: str, help_text: str, get_value: Callable[[CameraHealth], float | None]
    ) -> Metric:
        """Return a family with one sample for each camera."""
        values = {camera.name: get_value(camera) for camera in status.cameras}
        return _build_family(name, help_text, "camera", values)

    yield build_camera_family("frames_total", "Frames taken in.", lambda camera: camera.frames)
    yield build_camera_family("frame_rate_hertz", "Frames a second.", lambda camera: camera.rate)
    yield build_camera_family(
        "last_frame_timestamp_seconds",
        "When the newest frame was taken.",
        lambda camera: camera.last_frame,
    )
    yield build_camera_family(
        "backlog_seconds",
        "Of frames that its node has still to deliver.",
        lambda camera: camera.backlog,
    )
    yield build_camera_family(
        "view_square_metres", "The floor that a camera sees.", lambda camera: camera.view
    )
    late_names = {camera.name for camera in status.late_cameras}
    yield build_camera_family(
        "camera_late",
        "1 while its missing frames leave stored figures provisional.",
        lambda camera: camera.name in late_names,
    )
    reporting_cameras = [camera for camera in status.cameras if camera.view is not None]
    faults: dict[Any, bool] = {
        (camera.name, fault): camera.state == fault
        for camera in reporting_cameras
        for fault in FAULT_MESSAGES
    }
    faults |= {(camera.name, "usb2"): camera.slow_usb for camera in reporting_cameras}
    yield _build_family("camera_fault", "1 while a camera has it.", "camera fault", faults)
    offsets = {camera.name.partition("/")[0]: camera.clock_offset for camera in status.cameras}
    yield _build_family("clock_error_seconds", "How far a node's clock is ahead.", "node", offsets)
    distances = {
        pair.cameras: math.inf if pair.metres is None else pair.metres
        for pair in status.disagreements
    }
    yield _build_family("disagreement_metres", "Between two cameras.", "camera other", distances)
    for name, help_text, label_names, counts_by_source in (
        ("dropped_frames_total", "Frames that cannot be right.", "camera cause", status.dropped),
        ("refused_messages_total", "Messages that were not read.", "node cause", status.refused),
    ):
        values = {
            (source, cause): count
            for source, counts in counts_by_source.items()
            for cause, count in counts.items()
        }
        yield _build_family(name, help_text, label_names, values)


def _iter_hub_metrics(status: HubStatus) -> Iterator[Metric]:
    """Yield the families for the hub's disk, background jobs and feeds."""
    for name, help_text, value in (
        ("disk_free_bytes", "Beside the database.", status.disk.free),
        ("disk_writable", "0 while nothing can be stored.", status.disk.is_writable),
        ("last_period_timestamp_seconds", "The end of the newest one stored.", status.final_until),
        ("last_analysis_timestamp_seconds", "When it ended.", status.last_analysis),
        ("last_backup_timestamp_seconds", "When it was made.", status.last_backup),
        ("mqtt_connected", "1 while it is.", not status.mqtt.problem if status.mqtt else None),
    ):
        yield _build_family(name, help_text, "", {(): value})
    queue_lengths = {name: webhook.waiting for name, webhook in status.webhooks.items()}
    yield _build_family("webhook_waiting_messages", "Not yet delivered.", "webhook", queue_lengths)


def _build_family(
    name: str, help_text: str, label_names: str, values: Mapping[Any, float | None]
) -> Metric:
    """Return a counter if `name` ends in _total, or else a gauge. None values are omitted.

    `label_names` is space-separated. A key of `values` is one label value or a tuple of them.
    """
    family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = family_type(f"floorflow_{name}", help_text, labels=label_names.split())
    for key, value in values.items():
        if value is not None:
            family.add_metric([key] if isinstance(key, str) else key, value)
    return family
