"""Passes deliveries directly to a hub's pipeline, without nodes or sockets."""

from floorflow_common import protocol
from floorflow_hub.pipeline.site_pipeline import SitePipeline


def build_utc_delivery(batches: list[protocol.FrameBatch], now: float) -> protocol.Delivery:
    """Build a delivery from a node whose monotonic clock reads UTC, over a zero-latency link."""
    return protocol.Delivery(
        ticket=1, boot=batches[0].boot, sent=now, echo=protocol.ClockEcho(now, now), batches=batches
    )


def commit_delivery(
    pipeline: SitePipeline, node_name: str, delivery: protocol.Delivery | bytes
) -> protocol.Receipt:
    """Receive and commit `delivery`, which may be encoded already, and return its receipt."""
    payload = delivery if isinstance(delivery, bytes) else protocol.encode_message(delivery)
    receipt = pipeline.handle_delivery(node_name, payload)
    pipeline.inbox.commit()
    return receipt


def finalize_periods(pipeline: SitePipeline) -> None:
    """Run the finalizer until it has no work left at the current time."""
    while pipeline.run_finalizer_step()[0]:
        pass
