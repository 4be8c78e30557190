"""The stages from a node's delivery to live metrics and stored periods."""

import logging
import math

import msgspec
from sqlite_utils import Database

from floorflow_common import protocol
from floorflow_common.array_types import Float64Array
from floorflow_hub.core.clock import Clock
from floorflow_hub.core.geometry import Pose
from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.inputs.nodes.health import CameraHealth, compute_camera_health
from floorflow_hub.inputs.nodes.receiver import FrameReceiver, FrameSink
from floorflow_hub.storage.calibrations import load_active_poses
from floorflow_hub.storage.entities import forward_camera_renames, resolve_settings
from floorflow_hub.storage.inbox import Inbox
from floorflow_hub.storage.periods import DataOrigin
from floorflow_hub.storage.revisions import RevisedRow, pop_unpublished_revisions
from floorflow_hub.storage.series import activate_series
from floorflow_hub.storage.stored_settings import save_settings

from .completeness import CompletenessChecker
from .finalizer import PeriodFinalizer
from .live_tracker import LiveTracker
from .period_scheduler import DELIVERY_TIMEOUT_SECONDS, PeriodScheduler
from .settings_timeline import SettingsTimeline
from .snapshot import LateCamera, LiveSnapshot, StoredMetricsCache

log = logging.getLogger("floorflow.hub")

RECONNECT_TIMEOUT_SECONDS = 15.0  # After a restart, a running node delivers within this time.
MIN_SUCCESSOR_INTERVAL_SECONDS = 10.0  # Between two replacements of the live tracker.
# Revised rows go to the feeds in batches, so that a long backlog does not fill a webhook's queue.
REVISION_FEED_INTERVAL_SECONDS = 10.0
MAX_REVISED_ROWS_PER_MESSAGE = 1000


class SitePipeline:
    """Owns the receiver, and the scheduler, finalizer and live tracker that settings determine.

    It opens no socket and starts no process. It is not thread-safe.
    """

    live_tracker: LiveTracker

    def __init__(
        self,
        settings: SiteSettings,
        inbox: Inbox,
        database: Database,
        origin: DataOrigin,
        clock: Clock,
    ) -> None:
        self.settings = settings = resolve_settings(database, settings)
        self.inbox = inbox
        self.database = database
        self.clock = clock
        self.receiver = FrameReceiver(settings, inbox)
        self._origin = origin
        self._start_time = clock.get_monotonic_time()
        self._next_successor_time = self._next_revision_feed_time = -math.inf  # Monotonic.
        # Those that were already silent when the hub stopped are not waited for.
        frame_times = {c: p.last_frame_time for c, p in inbox.camera_progress.items()}
        cutoff_time = max(frame_times.values(), default=0) - DELIVERY_TIMEOUT_SECONDS
        self._expected_cameras = {c for c, time in frame_times.items() if time > cutoff_time}
        self._build_stages(settings, load_active_poses(database, settings))

    def apply_settings(self, settings: SiteSettings) -> None:
        """Adopt `settings`, and rebuild the stages if they or the stored poses affect counting."""
        settings = resolve_settings(self.database, settings)
        poses = load_active_poses(self.database, settings)
        if (
            poses != self._poses
            or settings.strip_feeds_and_alerts() != self.settings.strip_feeds_and_alerts()
        ):
            self._build_stages(settings, poses)
        self.settings = settings

    def handle_delivery(self, node_name: str, payload: bytes) -> protocol.Receipt:
        """Process one delivery and return its receipt, to be sent only after the inbox commits."""
        return self.receiver.handle_delivery(
            node_name, payload, self.clock.get_utc_time(), self.clock.get_monotonic_time()
        )

    def run_live_step(self) -> bool:
        """Track the newest frames, switch to a successor that is ready, and return if more wait."""
        has_backlog = self.live_tracker.process_frames(self.clock.get_utc_time())
        if self.live_tracker.successor:
            has_backlog |= self.live_tracker.successor.process_frames(self.clock.get_utc_time())
            if successor := self.live_tracker.get_ready_successor(self.clock.get_utc_time()):
                self.live_tracker = self.receiver.sinks["live"] = successor
        return has_backlog

    def run_finalizer_step(self) -> tuple[bool, bool]:
        """Run one finalizer step. Return whether there was work, and whether it stored a period.

        A live tracker that missed frames gets a successor from the checkpoints.
        """
        previous_count = self.finalizer.stored_period_count
        has_worked = self.finalizer.run_step()
        monotonic_now = self.clock.get_monotonic_time()
        if has_stored := self.finalizer.stored_period_count > previous_count:
            self._next_successor_time = monotonic_now
        elif (
            not self.live_tracker.successor
            and monotonic_now >= self._next_successor_time
            and self._completeness.can_complete_tracker(self.live_tracker)
        ):
            self._next_successor_time = monotonic_now + MIN_SUCCESSOR_INTERVAL_SECONDS
            self.live_tracker.successor = self._create_live_tracker(self.settings)
            has_worked = True
        return has_worked, has_stored

    def build_snapshot(self, stored_metrics: StoredMetricsCache, now: float) -> LiveSnapshot:
        """Return the live metrics, with today's totals and the cameras that are late."""
        tracker = self.live_tracker
        head_start = self.inbox.revision_state.head_start
        unheard_cameras = set()
        if self.clock.get_monotonic_time() < self._start_time + RECONNECT_TIMEOUT_SECONDS:
            unheard_cameras = self._expected_cameras - {*self.receiver.health.last_delivery_times}
        snapshot = tracker.build_snapshot(now)
        snapshot.late_cameras = self.list_late_cameras()
        stored_metrics.fill_snapshot(
            snapshot,
            {start: totals for start, totals in tracker.line_totals.items() if start >= head_start},
            self._completeness.find_incomplete_lines(tracker, unheard_cameras),
            now,
        )
        return snapshot

    def list_late_cameras(self) -> list[LateCamera]:
        """Return the cameras whose missing frames leave stored figures provisional."""
        return self._completeness.list_late_cameras()

    def pop_revised_rows(self) -> list[RevisedRow]:
        """Return the next batch of revised rows for the feeds, or none if it is not yet due."""
        monotonic_now = self.clock.get_monotonic_time()
        if monotonic_now < self._next_revision_feed_time:
            return []
        rows = pop_unpublished_revisions(self.database, MAX_REVISED_ROWS_PER_MESSAGE)
        if len(rows) < MAX_REVISED_ROWS_PER_MESSAGE:
            self._next_revision_feed_time = monotonic_now + REVISION_FEED_INTERVAL_SECONDS
        return rows

    def get_poses(self) -> dict[str, Pose]:
        """Return the pose in use for each camera that has one. Any thread may call this."""
        return self._poses

    def get_positions(self) -> Float64Array | None:
        """Return the people's current positions, shape (people, 2), or None if they are stale."""
        return self.live_tracker.get_positions(self.clock.get_utc_time())

    def encode_positions(self) -> msgspec.Raw | None:
        """Return `get_positions` as JSON, which is cached until the positions change."""
        return self.live_tracker.encode_positions(self.clock.get_utc_time())

    def get_camera_views(self) -> tuple[dict[str, Pose], dict[str, bytes]]:
        """Return the cameras' poses and their latest packed visibility masks."""
        return self.get_poses(), dict(self.receiver.health.visibility_masks)

    def get_camera_health(self) -> list[CameraHealth]:
        """Return the current health of each configured camera."""
        now = self.clock.get_utc_time()
        return compute_camera_health(
            self.settings, self.receiver.health, self.inbox.camera_progress, now
        )

    def set_aiming_deadline(self, camera_id: str, deadline: float) -> None:
        """Keep a camera in aiming mode until the monotonic time `deadline`."""
        self.receiver.aiming_deadlines[camera_id] = deadline

    def set_calibration_sink(self, sink: FrameSink | None) -> None:
        """Pass every new frame to `sink` too, or stop doing so if it is None."""
        if sink:
            self.receiver.sinks["calibration"] = sink
        else:
            del self.receiver.sinks["calibration"]

    def _build_stages(self, settings: SiteSettings, poses: dict[str, Pose]) -> None:
        """Store `settings`, activate their series, and create the stages that depend on them."""
        with self.database.atomic():
            save_settings(self.database, settings, is_live=True)
            activate_series(self.database, settings, poses)
        inbox, clock = self.inbox, self.clock
        forward_camera_renames(self.database, inbox.rename_cameras)
        self._timeline = timeline = SettingsTimeline(
            inbox, self.database, settings, poses, clock.get_utc_time()
        )
        scheduler = PeriodScheduler(inbox, timeline, clock, self._get_delivery_time)
        self._completeness = CompletenessChecker(inbox, timeline, scheduler, clock)
        self.finalizer = PeriodFinalizer(
            settings, inbox, self.database, timeline, scheduler, self._origin, clock
        )
        self.live_tracker = self.receiver.sinks["live"] = self._create_live_tracker(settings)
        self.receiver.configure_cameras(settings, poses)
        self._poses = poses  # Set last, so that a rebuild that fails is repeated.
        if unplaced := ", ".join(sorted(settings.cameras.keys() - poses.keys())):
            log.warning("not placed, so counting nothing: %s; place or calibrate", unplaced)

    def _create_live_tracker(self, settings: SiteSettings) -> LiveTracker:
        """Return a tracker that resumes from the checkpoints and the open period's frames."""
        trainers = self.finalizer.trainer.area_trainers
        tracker = LiveTracker(
            settings, self.inbox, self._timeline, trainers, self.clock.get_utc_time()
        )
        self._completeness.mark_unstored_cameras(tracker)
        return tracker

    def _get_delivery_time(self, camera_id: str) -> float:
        """Return the monotonic time of the camera's last new frames, or of the hub's start."""
        is_expected = camera_id in self._expected_cameras or not self._expected_cameras
        return self.receiver.health.last_delivery_times.get(
            camera_id, self._start_time if is_expected else -math.inf
        )
