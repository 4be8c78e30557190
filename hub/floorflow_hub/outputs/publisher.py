"""Publication of live state, alerts and revised rows to the configured MQTT broker and webhooks."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import msgspec

from floorflow_hub.core.settings import MqttSettings, SiteSettings
from floorflow_hub.pipeline.snapshot import LiveSnapshot
from floorflow_hub.storage.alerts import Alert, OutboxMessage
from floorflow_hub.storage.revisions import RevisedRow

from .mqtt import MqttPublisher, MqttTopics
from .webhooks import WebhookDispatcher

MQTT_PUBLISH_INTERVAL_SECONDS = 5.0


class FeedPublisher:
    """Owns the MQTT connection and the webhook queues."""

    def __init__(
        self,
        settings: SiteSettings,
        hub_key: str,
        config_directory: Path,
        outbox: Iterable[OutboxMessage],
    ) -> None:
        self._hub_id = hub_key[:8]
        self._config_directory = config_directory
        self.webhooks = WebhookDispatcher(settings, outbox)
        self.mqtt: MqttPublisher | None = None
        self._mqtt_settings: MqttSettings | None = None
        self.apply_settings(settings)

    def apply_settings(self, settings: SiteSettings) -> None:
        """Update the webhooks and topics, and reconnect if the MQTT settings have changed."""
        self.webhooks.apply_settings(settings)
        self._topics = MqttTopics(settings, self._hub_id)
        self._next_publish_time = 0.0  # Monotonic.
        if settings.mqtt != self._mqtt_settings:
            self._mqtt_settings = settings.mqtt
            self.close()
            self.mqtt = (
                MqttPublisher(settings.mqtt, self._topics, self._config_directory)
                if settings.mqtt
                else None
            )

    def publish_snapshot(
        self,
        snapshot: LiveSnapshot,
        open_alerts: Sequence[Alert],
        changed_alerts: Sequence[Alert],
        day_start: int,
        now: float,
        monotonic_time: float,
    ) -> None:
        """Send `changed_alerts` to the webhooks, and the state to MQTT if an update is due."""
        for alert in changed_alerts:
            self.webhooks.enqueue_alert(alert, now)
        self.webhooks.dispatch_messages(now, monotonic_time)
        if not self.mqtt or self.mqtt.error:
            return  # Messages are not queued while disconnected, as they would arrive stale.
        if changed_alerts or self.mqtt.needs_republish or monotonic_time >= self._next_publish_time:
            self._next_publish_time = monotonic_time + MQTT_PUBLISH_INTERVAL_SECONDS
            snapshot = snapshot.round_short_queue_waits()
            self.mqtt.publish_messages(
                self._topics.build_messages(snapshot, open_alerts, day_start)
            )

    def publish_revisions(self, rows: Sequence[RevisedRow], now: float) -> None:
        """Queue one message with the revised `rows`, if any, for each webhook and for MQTT."""
        if rows:
            self.webhooks.enqueue_event("figures.revised", {"rows": rows}, now)
            if self.mqtt:
                payload = msgspec.json.encode({"rows": rows})
                self.mqtt.publish_event(self._topics.revisions_topic, payload)

    def close(self) -> None:
        if self.mqtt:
            self.mqtt.close()
