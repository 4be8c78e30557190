"""The thread-safe interface to a running hub. Its calls run on the main loop."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec
from sqlite_utils import Database

from floorflow_common.errors import InputError
from floorflow_hub.analytics.calibration.pose_graph import calibrate_cameras
from floorflow_hub.core.clock import Clock
from floorflow_hub.core.geometry import Pose
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.core.settings_store import SettingsMutator, SettingsStore
from floorflow_hub.inputs.nodes.enrollment import Invitation, InvitationRegistry
from floorflow_hub.outputs.status import HubStatus
from floorflow_hub.pipeline.site_pipeline import SitePipeline
from floorflow_hub.pipeline.snapshot import LiveSnapshot
from floorflow_hub.storage.alerts import Alert
from floorflow_hub.storage.calibrations import save_calibration
from floorflow_hub.storage.edits import EditRequest, apply_edit
from floorflow_hub.storage.merge import MergeSummary

from .calibration_job import CalibrationJob, CalibrationRecording
from .call_queue import CallQueue
from .main_loop import HubService
from .monitor import SiteMonitor

AIMING_TIMEOUT_SECONDS = 600  # So that a camera left in aiming mode resumes counting.


class HubController:
    """What the web layer may ask of the hub. A call that raises has had no effect."""

    def __init__(
        self,
        *,
        service: HubService,
        pipeline: SitePipeline,
        site_monitor: SiteMonitor,
        call_queue: CallQueue,
        settings_store: SettingsStore,
        invitations: InvitationRegistry,
        node_port: int,
        data_directory: Path,
        clock: Clock,
    ) -> None:
        self._service = service
        self._pipeline = pipeline
        self._monitor = site_monitor
        self._call_queue = call_queue
        self._settings_store = settings_store
        self._invitations = invitations
        self._node_port = node_port
        self.data_directory = data_directory
        self.clock = clock
        self.calibration_job = CalibrationJob(self._set_recording, self._fit_calibration, clock)

    @property
    def settings(self) -> SiteSettings:
        """The settings in effect."""
        return self._pipeline.settings

    def get_snapshot(self) -> tuple[LiveSnapshot, list[Alert]]:
        """Return the live metrics and the open alerts."""
        return self._call_queue.submit_and_wait(
            lambda: (self._monitor.get_snapshot(), self._monitor.get_open_alerts())
        )

    def get_positions(self) -> tuple[LiveSnapshot, msgspec.Raw | None]:
        """Return the live metrics, and the positions as JSON pairs, unless they are stale."""
        return self._call_queue.submit_and_wait(
            lambda: (self._monitor.get_snapshot(), self._pipeline.encode_positions())
        )

    def get_camera_views(self) -> tuple[dict[str, Pose], dict[str, bytes]]:
        """Return the cameras' poses and their latest packed visibility masks."""
        return self._call_queue.submit_and_wait(self._pipeline.get_camera_views)

    def get_status(self) -> HubStatus:
        """Return the health of the hub, its cameras and its feeds."""
        return self._call_queue.submit_and_wait(self._service.get_status)

    def write_database(
        self, change: Callable[[Database], object], *, invalidates_results: bool = False
    ) -> None:
        """Call `change` with the database. If it `invalidates_results`, reload and reanalyze."""
        self._call_queue.submit_and_wait(
            lambda: self._service.write_database(change, invalidates_results=invalidates_results)
        )

    def submit_edit(self, edit: EditRequest) -> None:
        """Store a user's edit of the results, and schedule an analysis."""
        self.write_database(
            lambda database: apply_edit(database, self.settings, edit), invalidates_results=True
        )

    def import_history(self, source_directory: Path, start: int, end: int) -> MergeSummary:
        """Merge the periods from `start` to `end` (UTC) of the database in `source_directory`."""
        return self._call_queue.submit_and_wait(
            lambda: self._service.import_history(source_directory, start, end)
        )

    def update_settings(self, mutator: SettingsMutator) -> None:
        """Change and save site.toml, and wait for the main loop to apply it."""
        self._service.require_writable_disk()
        self._settings_store.update_settings(mutator)
        # The change is saved, so it takes effect even if the loop is stalled or restarting.
        with suppress(InputError):
            self._call_queue.submit_and_wait(self._service.apply_pending_changes)

    def invite_node(self, node_name: str, ttl_seconds: int, *, is_replacement: bool) -> Invitation:
        """Issue a single-use code that enrolls or replaces the node `node_name`."""
        self._service.require_writable_disk()
        code = self._call_queue.submit_and_wait(
            lambda: self._invitations.create_invitation(
                node_name, ttl_seconds, is_replacement=is_replacement
            )
        )
        return Invitation(code, ttl_seconds, self._node_port)

    def set_aiming_mode(self, camera_id: str, *, is_enabled: bool) -> None:
        """Put a camera in aiming mode for up to AIMING_TIMEOUT_SECONDS, or end that mode."""
        if camera_id not in self.settings.cameras:
            raise InputError(f"there is no camera {camera_id!r}")
        self._service.require_writable_disk()
        deadline = self.clock.get_monotonic_time() + AIMING_TIMEOUT_SECONDS if is_enabled else 0
        self._call_queue.submit_and_wait(
            lambda: self._pipeline.set_aiming_deadline(camera_id, deadline)
        )

    def _set_recording(self, recording: CalibrationRecording | None) -> None:
        """Start or stop recording frames. There is no timeout, as a stop must never be lost."""
        self._call_queue.submit_call(
            lambda: self._pipeline.set_calibration_sink(recording)
        ).result()

    def _fit_calibration(self, recording: CalibrationRecording) -> None:
        """Estimate the camera poses from `recording`, and store and activate them."""
        result = calibrate_cameras(recording.build_trajectories(), self.settings.cameras)
        poses = self._pipeline.get_poses() | result.poses
        self.settings.validate_grid_size([pose[:2] for pose in poses.values()])
        self.write_database(
            lambda database: save_calibration(database, result, self.clock.get_utc_time()),
            invalidates_results=True,
        )
