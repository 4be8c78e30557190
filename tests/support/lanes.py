"""Frames of the `lanes` scenario, delivered to a hub in real or simulated time."""

import time
from contextlib import contextmanager

import msgspec

from floorflow_common import keys, protocol
from floorflow_edge.service.spool import Spool
from floorflow_edge.service.uplink import Uplink
from floorflow_hub.application import open_hub
from floorflow_hub.inputs.nodes.server import NodeMessage
from floorflow_sim.harness.deliveries import build_utc_delivery
from floorflow_sim.harness.simulated_clock import SimulatedClock
from floorflow_sim.scenarios import lanes
from support.commands import wait_until

LANE_FPS = 2
SIMULATED_START_TIME = 1_700_000_100  # In the past, and a multiple of every period in use.
STEP_SECONDS = 0.5
SOCKET_WAIT_SECONDS = 0.02  # Real time.


def open_simulated_hub(settings, directory, clock=None):
    """Open a hub that runs in simulated time, and has no analysis process."""
    clock = clock or SimulatedClock(SIMULATED_START_TIME)
    return open_hub(settings, directory, clock=clock, is_analysis_enabled=False)


def build_lane_batch(since, until, view=lanes.PACKED_VISIBILITY_MASK, extra=b"", boot="boot"):
    """Build camera "c"'s frames between two UTC times, each with the packed points `extra`."""
    frames = [
        protocol.DetectionFrame(
            n, n / LANE_FPS, lanes.simulate_packed_detections(n / LANE_FPS) + extra
        )
        for n in range(int(since * LANE_FPS), int(until * LANE_FPS))
    ]
    return protocol.FrameBatch(boot, "c", view, None, frames)


def deliver_batches(hub, node_name, batches):
    """Pass `batches` to the hub without a socket, and return the receipt."""
    payload = protocol.encode_message(build_utc_delivery(batches, hub.clock.get_utc_time()))
    return hub.process_messages([NodeMessage(b"", node_name, payload)])[0]


def deliver_lane_frames(hub, since, until, node="n0", **options):
    """Deliver the frames between two UTC times, and return the receipt."""
    return deliver_batches(hub, node, [build_lane_batch(since, until, **options)])


def run_simulated_step(hub, *, has_frames=True):
    """Advance a simulated clock by STEP_SECONDS, deliver n0's new frames, and run the loop once."""
    hub.clock.advance_time(STEP_SECONDS)
    if has_frames:
        deliver_lane_frames(hub, hub.clock.utc_time - STEP_SECONDS, hub.clock.utc_time)
    hub.run_iteration()


@contextmanager
def open_simulated_node(hub, key_directory, camera_name="c"):
    """Connect a real spool and uplink to a simulated hub, and yield a function that steps both.

    Each step advances the time by STEP_SECONDS, and sends the new frames over the socket.
    """
    clock = hub.clock
    spool = Spool(key_directory / "simulated-spool.db", 3600, clock.utc_time)
    hub_key = keys.load_public_key(hub.data_directory)
    secret_key = keys.load_secret_key(key_directory)
    boot_id = str(key_directory)[-30:]
    uplink = Uplink(hub.node_server.address, hub_key, secret_key, boot_id, spool, [camera_name])

    def run_step():
        """Send one delivery, run the hub's loop, and read the receipt."""
        clock.advance_time(STEP_SECONDS)
        now = clock.utc_time
        batch = build_lane_batch(now - STEP_SECONDS, now, boot=boot_id)
        uplink.enqueue_batches([msgspec.structs.replace(batch, camera=camera_name)], now)
        uplink.process_events(now)
        hub.node_server.socket.poll(1000 * SOCKET_WAIT_SECONDS)
        hub.run_iteration()
        uplink.wait_for_event(now, now + SOCKET_WAIT_SECONDS)
        uplink.process_events(now)

    try:
        yield run_step
    finally:
        uplink.close()
        spool.close()


def finalize_pending_periods(hub):
    """Run the loop until the complete periods are stored, without waiting for the analysis."""
    hub.run_iteration()
    wait_until(lambda: not hub.is_busy, "the periods to be stored", on_poll=hub.run_iteration)


def get_timestamp_minutes_ago(minutes):
    """Return the start of the real minute that was `minutes` ago, in UTC seconds."""
    return int(time.time()) // 60 * 60 - 60 * minutes
