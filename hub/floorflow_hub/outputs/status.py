"""The hub's health status, as served by the API and exported to Prometheus."""

from collections import Counter

import msgspec

from floorflow_hub.inputs.nodes.health import CameraHealth
from floorflow_hub.pipeline.snapshot import LateCamera

from .webhooks import WebhookStatus


class DiskStatus(msgspec.Struct):
    """Disk usage of the data directory, in bytes."""

    free: int
    size: int
    floor: int  # The minimum free space, below which old data is deleted.
    database: int
    is_writable: bool


class MqttStatus(msgspec.Struct):
    """The state of the broker connection. There is no `problem` while it is connected."""

    problem: str | None


class CameraDisagreement(msgspec.Struct):
    """The distance between two cameras' positions for the same people."""

    cameras: tuple[str, str]
    metres: float | None  # None if it is too large to measure.


class HubStatus(msgspec.Struct):
    """The health of the hub, its cameras and its feeds. Times are Unix seconds."""

    time: float
    is_clock_doubted: bool  # The clock is behind the newest frame, so no frames are stored.
    cameras: list[CameraHealth]
    unplaced: list[str]  # Cameras without a pose.
    dropped: dict[str, dict[str, int]]  # Frame counts, by camera and cause.
    refused: dict[str, dict[str, int]]  # Message counts, by node and cause.
    disagreements: list[CameraDisagreement]
    disk: DiskStatus
    final_until: float | None  # The end of the newest stored period.
    late_cameras: list[LateCamera]
    last_analysis: float | None
    analysis_problem: str | None
    last_backup: float | None
    mqtt: MqttStatus | None
    webhooks: dict[str, WebhookStatus]
    # A sentence for each of "settings", "hub", "certificate", "disk" and "backup" that is at fault.
    problems: dict[str, str] = {}


def nest_counts_by_cause[Cause: str](
    counts: Counter[tuple[str, Cause]],
) -> dict[str, dict[str, int]]:
    """Convert {(name, cause): count} to {name: {cause: count}}."""
    nested: dict[str, dict[str, int]] = {}
    for (name, cause), count in counts.items():
        nested.setdefault(name, {})[cause] = count
    return nested
