"""The MQTT feed: retained state topics, Home Assistant discovery and the broker connection."""

import hashlib
import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec
from paho.mqtt.client import Client, MQTTMessage
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.reasoncodes import ReasonCode

from floorflow_hub.core.settings import MqttSettings, SiteSettings
from floorflow_hub.core.timestamps import format_iso_timestamp
from floorflow_hub.pipeline.snapshot import LiveSnapshot
from floorflow_hub.storage.alerts import Alert

log = logging.getLogger("floorflow.mqtt")

DISCOVERY_PREFIX = "homeassistant"
KEEP_ALIVE_SECONDS = 20
MAX_RECONNECT_DELAY_SECONDS = 15
MAX_QUEUED_EVENT_COUNT = 1000  # While the broker is unreachable.
ONLINE_PAYLOAD = b"online"
OFFLINE_PAYLOAD = b"offline"


class DiscoverySensor(NamedTuple):
    """A Home Assistant sensor that reads one key of a state topic's JSON payload."""

    payload_key: str
    name_suffix: str
    unit: str
    extra_config: dict[str, str] = {"state_class": "measurement"}  # noqa: RUF012


_DAILY_TOTAL_CONFIG = {
    "state_class": "total",
    "last_reset_value_template": "{{ value_json.since }}",
}
_PEOPLE_SENSOR = DiscoverySensor("people", "people", "people")
SENSORS_BY_ENTITY_TYPE = {
    "area": [_PEOPLE_SENSOR],
    "zone": [_PEOPLE_SENSOR, DiscoverySensor("density", "density", "people/m²")],
    "queue": [
        DiscoverySensor("people", "length", "people"),
        DiscoverySensor(
            "wait", "wait", "s", {"state_class": "measurement", "device_class": "duration"}
        ),
    ],
    "line": [
        DiscoverySensor("today_in", "in today", "people", _DAILY_TOTAL_CONFIG),
        DiscoverySensor("today_out", "out today", "people", _DAILY_TOTAL_CONFIG),
    ],
}


class MqttTopics:
    """The topics and payloads of one hub. `hub_id` distinguishes it from others on the broker."""

    def __init__(self, settings: SiteSettings, hub_id: str) -> None:
        self._settings = settings
        self.device_id = f"floorflow_{hub_id}"
        self._prefix = (settings.mqtt and settings.mqtt.topic) or f"floorflow/{hub_id}"
        self.availability_topic = f"{self._prefix}/availability"
        self.revisions_topic = f"{self._prefix}/revisions"
        self.topic_filters = [
            *(f"{self._prefix}/{entity_type}/+" for entity_type in SENSORS_BY_ENTITY_TYPE),
            f"{DISCOVERY_PREFIX}/sensor/{self.device_id}/+/config",
        ]
        self._discovery_messages = (
            dict(self._iter_discovery_messages())
            if settings.mqtt and settings.mqtt.discovery
            else {}
        )

    def build_messages(
        self, snapshot: LiveSnapshot, open_alerts: Sequence[Alert], day_start: int
    ) -> dict[str, bytes]:
        """Return the payload of every discovery and state topic that the broker should retain."""
        since = format_iso_timestamp(day_start, self._settings.tzinfo)
        states = {
            self._format_topic(entity_type, name): {
                "name": name,
                **fields,
                "coverage": round(coverage, 2),
            }
            for entity_type, name, coverage, fields in _iter_entity_states(snapshot, since)
        }
        states[f"{self._prefix}/alerts"] = {"open": len(open_alerts), "alerts": open_alerts}
        return self._discovery_messages | {
            topic: msgspec.json.encode(state) for topic, state in states.items()
        }

    def _format_topic(self, entity_type: str, name: str) -> str:
        """Return an entity's state topic, with its name percent-encoded as one topic level."""
        return f"{self._prefix}/{entity_type}/{quote(name, safe='')}"

    def _iter_discovery_messages(self) -> Iterator[tuple[str, bytes]]:
        """Yield the discovery topic and payload of every sensor."""
        for entity_type, sensors in SENSORS_BY_ENTITY_TYPE.items():
            for name in self._settings.get_entry_names(entity_type):
                for sensor in sensors:
                    yield self._build_discovery_message(
                        self._format_topic(entity_type, name),
                        f"{name} {sensor.name_suffix}",
                        sensor,
                    )
        yield self._build_discovery_message(
            f"{self._prefix}/alerts", "Open alerts", DiscoverySensor("open", "", "alerts")
        )

    def _build_discovery_message(
        self, state_topic: str, name: str, sensor: DiscoverySensor
    ) -> tuple[str, bytes]:
        """Return one sensor's discovery topic and payload.

        To prevent template injection, user-defined names appear only in plain-text fields.
        """
        sensor_key = f"{state_topic.removeprefix(self._prefix)} {sensor.payload_key}"
        object_id = hashlib.sha256(sensor_key.encode()).hexdigest()[:12]
        expression = f"value_json.{sensor.payload_key}"
        config = {
            "name": name,
            "unique_id": f"{self.device_id}_{object_id}",
            "state_topic": state_topic,
            "value_template": f"{{{{ {expression} }}}}",
            "unit_of_measurement": sensor.unit,
            "availability": [
                {"topic": self.availability_topic},
                {
                    "topic": state_topic,
                    "value_template": f"{{{{ 'offline' if {expression} is none else 'online' }}}}",
                },
            ],
            "availability_mode": "all",
            "device": {
                "identifiers": [self.device_id],
                "name": self._settings.name,
                "model": "floorflow",
            },
            **sensor.extra_config,
        }
        return (
            f"{DISCOVERY_PREFIX}/sensor/{self.device_id}/{object_id}/config",
            msgspec.json.encode(config),
        )


def _iter_entity_states(
    snapshot: LiveSnapshot, since: str
) -> Iterator[tuple[str, str, float, dict[str, Any]]]:
    """Yield the type, name, coverage and payload fields of each area, zone, queue and line."""
    for name, area in snapshot.areas.items():
        label = area.configuration
        yield (
            "area",
            name,
            area.coverage,
            {
                "people": area.people,
                "status": label and label.status,
                "pattern": label and label.pattern,
            },
        )
    for name, zone in snapshot.zones.items():
        yield (
            "zone",
            name,
            zone.coverage,
            {"people": zone.people, "density": zone.density and round(zone.density, 2)},
        )
    for name, queue in snapshot.queues.items():
        yield (
            "queue",
            name,
            queue.coverage,
            {
                "people": queue.people,
                "wait": queue.predicted_wait and round(queue.predicted_wait),
                "at_least": queue.at_least,
            },
        )
    for name, line in snapshot.lines.items():
        yield (
            "line",
            name,
            line.coverage,
            {"today_in": line.today_in, "today_out": line.today_out, "since": since},
        )


class MqttPublisher:
    """A broker connection that keeps the retained topics in sync with the latest messages.

    The callbacks run on paho's network thread, and only set state for `publish_messages`.
    """

    def __init__(self, settings: MqttSettings, topics: MqttTopics, config_directory: Path) -> None:
        """Start connecting in the background. `settings.ca` is relative to `config_directory`."""
        self._topics = topics
        self._host = settings.host
        self.error: str | None = "connecting"  # None while connected.
        self.needs_republish = False  # Whether unchanged messages must be published too.
        self._published_messages: dict[str, bytes] = {}
        self._retained_topics: set[str] = set()  # Reported by the broker, and not yet checked.
        client = self._client = Client(CallbackAPIVersion.VERSION2, topics.device_id)
        client.will_set(topics.availability_topic, OFFLINE_PAYLOAD, qos=1, retain=True)
        client.username_pw_set(settings.username, settings.password)
        client.reconnect_delay_set(1, MAX_RECONNECT_DELAY_SECONDS)
        client.max_queued_messages_set(MAX_QUEUED_EVENT_COUNT)
        client.on_connect = self._handle_connect
        client.on_message = self._handle_message
        client.on_connect_fail = lambda *_: self._set_error("cannot be reached, or is not trusted")
        client.on_disconnect = lambda *_: self._set_error(self.error or "dropped the connection")
        if settings.tls:
            try:
                client.tls_set(settings.ca and str(config_directory / settings.ca))
            except (OSError, ValueError) as error:
                self._set_error(f"is not tried, as `ca` cannot be read ({error})")
                return
        port = settings.port or (8883 if settings.tls else 1883)
        client.connect_async(settings.host, port, KEEP_ALIVE_SECONDS)
        client.loop_start()

    def publish_messages(self, messages: Mapping[str, bytes]) -> None:
        """Publish the changed `messages`, and clear retained topics that are not among them.

        Call it only while `error` is None.
        """
        is_republish, self.needs_republish = self.needs_republish, False
        existing_topics = set(self._published_messages)
        while self._retained_topics:  # The network thread may add to the set concurrently.
            existing_topics.add(self._retained_topics.pop())
        for topic in existing_topics - messages.keys():
            self._client.publish(topic, b"", retain=True)
        for topic, payload in messages.items():
            if is_republish or self._published_messages.get(topic) != payload:
                self._client.publish(topic, payload, retain=True)
        self._published_messages = dict(messages)
        if is_republish:  # Last, so that subscribers never treat stale values as current.
            self._client.publish(self._topics.availability_topic, ONLINE_PAYLOAD, retain=True)

    def publish_event(self, topic: str, payload: bytes) -> None:
        """Publish a message that is not retained, at least once. It waits for a connection."""
        self._client.publish(topic, payload, qos=1)

    def close(self) -> None:
        """Publish the offline status, waiting up to one second, and disconnect."""
        self._client.on_disconnect = self._client.on_connect_fail = None
        with suppress(RuntimeError):  # Not connected: the broker publishes the last will instead.
            self._client.publish(
                self._topics.availability_topic, OFFLINE_PAYLOAD, qos=1, retain=True
            ).wait_for_publish(1)
        self._client.disconnect()
        # loop_stop joins the network thread, which a connection attempt can block for seconds.
        threading.Thread(target=self._client.loop_stop, daemon=True).start()

    def _handle_connect(
        self, client: Client, _userdata: Any, _flags: Any, reason: ReasonCode, _properties: Any
    ) -> None:
        """Subscribe and request a republish, or record why the broker rejected the connection."""
        if reason.is_failure:
            self._set_error(f"refuses the hub: {reason}")
            return
        # Subscribing to the hub's own topics reveals those retained for deleted zones and lines.
        topic_filters = (
            *self._topics.topic_filters,
            self._topics.availability_topic,
            f"{DISCOVERY_PREFIX}/status",
        )
        client.subscribe([(topic_filter, 0) for topic_filter in topic_filters])
        self.needs_republish = True
        self._set_error(None)

    def _handle_message(self, _client: Client, _userdata: Any, message: MQTTMessage) -> None:
        """Record a retained topic, or request a republish when subscribers' state is stale."""
        if message.topic == self._topics.availability_topic:
            # The last will of a previous connection can arrive after this one has connected.
            self.needs_republish |= message.payload == OFFLINE_PAYLOAD and not message.retain
        elif message.topic == f"{DISCOVERY_PREFIX}/status":  # Home Assistant has started.
            self.needs_republish |= message.payload == ONLINE_PAYLOAD
        elif message.retain:
            self._retained_topics.add(message.topic)

    def _set_error(self, error: str | None) -> None:
        """Set `error`, and log it if it has changed."""
        if error != self.error:
            level = logging.WARNING if error else logging.INFO
            log.log(level, "the MQTT broker %s %s", self._host, error or "is connected")
        self.error = error
