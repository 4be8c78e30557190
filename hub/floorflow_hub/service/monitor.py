"""Evaluates the alert conditions each second, and publishes the live state to the feeds.

Only `flush_alerts` writes to disk, so alerts continue while the disk is full.
"""

import logging
from collections.abc import Callable, Iterable
from itertools import chain

import msgspec

from floorflow_hub.core.settings import SiteSettings
from floorflow_hub.core.timestamps import floor_to_local_midnight
from floorflow_hub.outputs.publisher import FeedPublisher
from floorflow_hub.pipeline.alerts import (
    AlertCondition,
    AlertDebouncer,
    LimitEvaluator,
    evaluate_camera_conditions,
    evaluate_crowd_conditions,
    evaluate_rare_event_conditions,
)
from floorflow_hub.pipeline.site_pipeline import SitePipeline
from floorflow_hub.pipeline.snapshot import LiveSnapshot, StoredMetricsCache
from floorflow_hub.storage.alerts import Alert, load_alerts, save_alerts

log = logging.getLogger("floorflow.alerts")

UPDATE_INTERVAL_SECONDS = 1.0
MAX_ELAPSED_SECONDS = 3.0  # A longer stall counts as this much of an alert's hold time.
SNAPSHOT_TTL_SECONDS = 0.1  # All requests within this time share one snapshot.


class SiteMonitor:
    """Combines the live and stored metrics into snapshots, and opens and closes alerts."""

    def __init__(self, pipeline: SitePipeline, publisher: FeedPublisher) -> None:
        self.publisher = publisher
        self._pipeline = pipeline
        self._clock = pipeline.clock
        database = pipeline.database
        last_id = max((alert.id for alert in load_alerts(database, "1", limit=1)), default=0)
        self._debouncer = AlertDebouncer(load_alerts(database, "end IS NULL")[::-1], last_id)
        self._limit_evaluator = LimitEvaluator(pipeline.settings)
        self._condition_sources: list[Callable[[], Iterable[AlertCondition]]] = []
        self._unsaved_alerts: dict[int, Alert] = {}
        self._last_update_time: float | None = None  # Monotonic.
        self.reload_stored_metrics()

    def add_condition_source(self, evaluate: Callable[[], Iterable[AlertCondition]]) -> None:
        """Include the conditions that `evaluate` returns in every later update."""
        self._condition_sources.append(evaluate)

    def apply_settings(self, settings: SiteSettings) -> None:
        """Adopt the limits and feeds of `settings`, which the pipeline must already use."""
        self._limit_evaluator = LimitEvaluator(settings)
        self._debouncer.update_places(load_alerts(self._pipeline.database, "end IS NULL"))
        self.publisher.apply_settings(settings)
        self.reload_stored_metrics()

    def reload_stored_metrics(self) -> None:
        """Read today's totals and recent events again. Call it after storing periods or results."""
        self.stored_metrics = StoredMetricsCache(
            self._pipeline.database, self._pipeline.settings, self._clock.get_utc_time()
        )
        self._cached_snapshot: tuple[float, LiveSnapshot] | None = None

    def get_open_alerts(self) -> list[Alert]:
        """Return copies of the open alerts, which other threads may keep."""
        return [msgspec.structs.replace(alert) for alert in self._debouncer.open_alerts.values()]

    def get_snapshot(self) -> LiveSnapshot:
        """Return the live metrics with today's totals, at most SNAPSHOT_TTL_SECONDS old."""
        now = self._clock.get_utc_time()
        if self._cached_snapshot and abs(now - self._cached_snapshot[0]) < SNAPSHOT_TTL_SECONDS:
            return self._cached_snapshot[1]
        day_start = floor_to_local_midnight(now, self._pipeline.settings.tzinfo)
        if day_start != self.stored_metrics.day_start:
            self.reload_stored_metrics()
        snapshot = self._pipeline.build_snapshot(self.stored_metrics, now)
        self._cached_snapshot = now, snapshot
        return snapshot

    def update_alerts_if_due(self) -> None:
        """Open and close alerts and publish the state, once per UPDATE_INTERVAL_SECONDS."""
        monotonic_now = self._clock.get_monotonic_time()
        last_time = self._last_update_time
        if last_time is not None and monotonic_now < last_time + UPDATE_INTERVAL_SECONDS:
            return
        elapsed_seconds = min(monotonic_now - (last_time or monotonic_now), MAX_ELAPSED_SECONDS)
        self._last_update_time = monotonic_now
        now = self._clock.get_utc_time()
        pipeline = self._pipeline
        snapshot = self.get_snapshot()
        conditions = chain(
            self._limit_evaluator.evaluate_conditions(snapshot.round_short_queue_waits()),
            evaluate_camera_conditions(
                pipeline.get_camera_health(), pipeline.get_poses(), pipeline.settings.camera_hold
            ),
            evaluate_crowd_conditions(snapshot),
            evaluate_rare_event_conditions(self.stored_metrics.get_recent_rare_events(now)),
            *(evaluate() for evaluate in self._condition_sources),
        )
        changed_alerts = self._debouncer.update_alerts(conditions, elapsed_seconds, now)
        for alert in changed_alerts:
            self._unsaved_alerts[alert.id] = alert
            if alert.end is None:
                log.warning("alert: %s, %s: %s", alert.name, alert.place, alert.text)
            else:
                log.info("alert over: %s, %s", alert.name, alert.place)
        day_start = self.stored_metrics.day_start
        self.publisher.publish_snapshot(
            snapshot, self.get_open_alerts(), changed_alerts, day_start, now, monotonic_now
        )

    def flush_alerts(self) -> None:
        """Store the changed alerts and the webhooks' undelivered messages in one transaction."""
        self.publisher.publish_revisions(
            self._pipeline.pop_revised_rows(), self._clock.get_utc_time()
        )
        webhooks = self.publisher.webhooks
        if self._unsaved_alerts or webhooks.has_unsaved_changes:
            save_alerts(
                self._pipeline.database,
                self._unsaved_alerts.values(),
                webhooks.iter_pending_messages(),
            )
            self._unsaved_alerts = {}
            webhooks.has_unsaved_changes = False
