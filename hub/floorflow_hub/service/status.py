"""Collects the health of a running hub from its components and its data directory."""

import math
import shutil
from pathlib import Path

from floorflow_hub.outputs.report.html_report import REPORT_FILE_NAME
from floorflow_hub.outputs.status import (
    CameraDisagreement,
    DiskStatus,
    HubStatus,
    MqttStatus,
    nest_counts_by_cause,
)
from floorflow_hub.pipeline.site_pipeline import SitePipeline
from floorflow_hub.storage import backup
from floorflow_hub.storage.database import DATABASE_FILE_NAME

from .monitor import SiteMonitor


def build_hub_status(
    pipeline: SitePipeline,
    site_monitor: SiteMonitor,
    data_directory: Path,
    *,
    is_clock_unreliable: bool,
    is_disk_writable: bool,
    analysis_error: str | None,
) -> HubStatus:
    """Return the hub's current status. Call it on the main loop's thread."""
    health = pipeline.receiver.health
    poses = pipeline.get_poses()
    publisher = site_monitor.publisher
    disk_usage = shutil.disk_usage(data_directory)
    report_path = data_directory / REPORT_FILE_NAME
    database_path = data_directory / DATABASE_FILE_NAME  # Missing if it could not be created.
    backup_paths = backup.list_backups(data_directory / backup.BACKUP_DIRECTORY_NAME)
    return HubStatus(
        time=pipeline.clock.get_utc_time(),
        is_clock_doubted=is_clock_unreliable,
        cameras=pipeline.get_camera_health(),
        unplaced=[camera_id for camera_id in pipeline.settings.cameras if camera_id not in poses],
        dropped=nest_counts_by_cause(health.dropped_frame_counts),
        refused=nest_counts_by_cause(health.rejected_message_counts),
        disagreements=[
            CameraDisagreement(pair, meters if math.isfinite(meters) else None)
            for pair, meters in pipeline.finalizer.drift_monitor.drift_meters.items()
        ],
        disk=DiskStatus(
            free=disk_usage.free,
            size=disk_usage.total,
            floor=pipeline.settings.keep.free_mb * 10**6,
            database=database_path.stat().st_size if database_path.exists() else 0,
            is_writable=is_disk_writable,
        ),
        final_until=site_monitor.stored_metrics.finalized_until or None,
        late_cameras=pipeline.list_late_cameras(),
        last_analysis=report_path.stat().st_mtime if report_path.exists() else None,
        analysis_problem=analysis_error,
        last_backup=max(map(backup.parse_backup_time, backup_paths), default=None),
        mqtt=MqttStatus(publisher.mqtt.error) if publisher.mqtt else None,
        webhooks=publisher.webhooks.get_statuses(),
    )
