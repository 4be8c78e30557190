"""The node's main loop. It reads the clocks, and passes the time to the cameras, spool and uplink.

Timestamps are sent uncorrected, and the hub converts them to its own clock.
"""

import itertools
import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from floorflow_common import keys, protocol
from floorflow_common.errors import InputError
from floorflow_common.filesystem import lock_directory
from floorflow_common.system import SystemdNotifier, is_clock_synchronized
from floorflow_edge.memory_lock import describe_swap_risk
from floorflow_edge.settings import CameraSettings, NodeSettings

from .camera_messages import FrameResult
from .camera_supervisor import CameraSupervisor
from .service_status import CameraStatus, StatusRecorder
from .spool import Spool
from .uplink import Uplink
from .usb_devices import scan_usb_cameras

log = logging.getLogger("floorflow.node")

BATCH_INTERVAL_SECONDS = 0.4
MAX_FRAMES_PER_BATCH = 256


class NodeClock:
    """The system's clocks. The simulator overrides them in a subclass."""

    def __init__(self) -> None:
        # Monotonic times are comparable only within one boot.
        self.boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()

    def get_monotonic_time(self) -> float:
        return time.monotonic()

    def get_wall_offset(self) -> float:
        """Return this node's UTC minus its monotonic time, in seconds."""
        return time.time() - time.monotonic()

    def is_synchronized(self) -> bool:
        return is_clock_synchronized()


class CameraSource(Protocol):
    """The part of `CameraSupervisor` that the main loop uses, and that the simulator implements."""

    camera: CameraSettings
    has_received_frames: bool
    is_finished: bool
    failure_message: str | None

    @property
    def has_slow_usb(self) -> bool: ...
    def collect_results(self, now: float, max_count: int, /) -> list[FrameResult]: ...
    def set_aiming(self, is_aiming: bool, /) -> None: ...
    def stop(self) -> None: ...


def run_node(
    settings: NodeSettings,
    config_directory: Path,
    stop_event: threading.Event,
    *,
    wait_for_cameras: bool = False,
) -> None:
    """Run the main loop with the configured cameras and the system's clocks.

    Raise InputError if a live camera's frames could be swapped to disk.
    """
    has_live_camera = any(camera.is_live for camera in settings.camera)
    if has_live_camera and (problem := describe_swap_risk()):
        raise InputError(problem)
    clock = NodeClock()
    scan_devices = scan_usb_cameras if has_live_camera else list
    run_main_loop(
        settings,
        config_directory,
        [CameraSupervisor(camera, settings, config_directory) for camera in settings.camera],
        clock,
        stop_event,
        wait_for_cameras=wait_for_cameras,
        recorder=StatusRecorder(config_directory / settings.data, clock.boot_id, scan_devices),
    )


def run_main_loop(
    settings: NodeSettings,
    config_directory: Path,
    sources: Sequence[CameraSource],
    clock: NodeClock,
    stop_event: threading.Event,
    *,
    wait_for_cameras: bool = False,
    recorder: StatusRecorder | None = None,
) -> None:
    """Forward the results of `sources` to the hub, through the spool.

    It runs until `stop_event` is set, or until every source has ended and the spool is empty. Paths
    in `settings` are relative to `config_directory`. Unless `wait_for_cameras`, it raises
    InputError if every camera fails before any has given a frame.
    """
    data_directory = config_directory / settings.data
    # Starting from the clock keeps sequence numbers increasing across restarts within one boot.
    counters = [itertools.count(int(clock.get_monotonic_time() * 1e6)) for _ in sources]
    with ExitStack() as stack:
        stack.enter_context(lock_directory(data_directory))
        spool = Spool(
            data_directory / "spool.db", settings.spool_hours * 3600, clock.get_monotonic_time()
        )
        stack.callback(spool.close)
        secret_key = keys.load_secret_key(data_directory)
        names = [source.camera.name for source in sources]
        uplink = Uplink(settings.hub, settings.hub_key, secret_key, clock.boot_id, spool, names)
        stack.callback(uplink.close)
        for source in sources:
            stack.callback(source.stop)

        notifier = SystemdNotifier()
        next_batch_time = 0.0
        logged_failures: set[str] = set()
        while not (
            stop_event.is_set()
            or (all(source.is_finished for source in sources) and spool.is_empty())
        ):
            if (now := clock.get_monotonic_time()) >= next_batch_time:
                for source in sources:
                    source.set_aiming(source.camera.name in uplink.aiming_cameras)
                batches = [
                    batch
                    for source, counter in zip(sources, counters, strict=True)
                    for batch in _collect_batches(source, clock, counter)
                ]
                uplink.enqueue_batches(batches, now)
                spool.flush_and_expire(now)
                # The signal that stops the service also kills its cameras' processes.
                if recorder and not stop_event.is_set():
                    recorder.update_status(_build_camera_statuses(sources), now)
                logged_failures = _report_failures(sources, logged_failures, wait_for_cameras)
                notifier.send_heartbeat(now)
                has_backlog = any(len(batch.frames) == MAX_FRAMES_PER_BATCH for batch in batches)
                next_batch_time = now if has_backlog else now + BATCH_INTERVAL_SECONDS
            uplink.process_events(clock.get_monotonic_time(), clock.get_wall_offset())
            uplink.wait_for_event(clock.get_monotonic_time(), next_batch_time)
        if recorder:
            recorder.record_stop(clock.get_monotonic_time())


def _build_camera_statuses(sources: Sequence[CameraSource]) -> dict[str, CameraStatus]:
    """Return each source's status, by camera name."""
    return {
        source.camera.name: CameraStatus(
            source.camera.source, source.has_received_frames, source.failure_message
        )
        for source in sources
    }


def _collect_batches(
    source: CameraSource, clock: NodeClock, sequence_numbers: Iterator[int]
) -> list[protocol.FrameBatch]:
    """Collect pending results, and start a new batch wherever the mask or the fault changes."""
    results = source.collect_results(clock.get_monotonic_time(), MAX_FRAMES_PER_BATCH)
    return [
        protocol.FrameBatch(
            boot=clock.boot_id,
            camera=source.camera.name,
            view=visibility_mask,
            wall_offset=clock.get_wall_offset() if clock.is_synchronized() else None,
            frames=[
                protocol.DetectionFrame(
                    next(sequence_numbers), result.time, result.packed_positions
                )
                for result in group
            ],
            fault=fault,
            slow_usb=source.has_slow_usb,
        )
        for (visibility_mask, fault), group in itertools.groupby(
            results, lambda result: (result.visibility_mask, result.fault)
        )
    ]


def _report_failures(
    sources: Sequence[CameraSource], logged_failures: set[str], wait_for_cameras: bool
) -> set[str]:
    """Log the failures that are not in `logged_failures`, and return the set for the next call.

    Unless `wait_for_cameras`, nothing is logged before the first frame, and InputError is raised
    once every source has failed.
    """
    failures = [source.failure_message for source in sources if source.failure_message]
    if not (wait_for_cameras or any(source.has_received_frames for source in sources)):
        if len(failures) == len(sources):
            raise InputError("; ".join(failures))
        return logged_failures
    for failure in set(failures) - logged_failures:
        log.warning("%s (trying again)", failure)
    return set(failures)
