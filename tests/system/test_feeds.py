"""MQTT against mosquitto, webhooks against a server, and the metrics against promtool."""

import base64
import hmac
import json
import subprocess
import time
from contextlib import ExitStack

import jinja2
import pytest
from msgspec.structs import replace
from standardwebhooks import WebhookVerificationError

from floorflow_common import keys, settings_file
from floorflow_edge.settings import CameraSettings, NodeSettings
from floorflow_hub.core.settings import (
    AlertRule,
    HubSettings,
    MqttSettings,
    Region,
    SiteSettings,
    WebhookSettings,
)
from floorflow_hub.outputs import webhooks
from floorflow_hub.pipeline.live_tracker import MAX_FRAME_AGE_SECONDS
from floorflow_hub.web.tls import ServerCertificate
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.harness.processes import find_free_port, start_fake_node, start_hub
from floorflow_sim.harness.simulated_clock import SimulatedClock
from support.commands import wait_until
from support.lanes import SIMULATED_START_TIME, open_simulated_hub, run_simulated_step
from support.manual import extract_code_blocks
from support.mqtt import run_broker, subscribe_to_all_topics
from support.web import (
    LOOPBACK_HUB_SETTINGS,
    ApiClient,
    SteppingAdminClient,
    run_hub_in_thread,
    run_webhook_receiver,
)

TOPIC_LEVELS_BY_ZONE = {
    "<script>": "%3Cscript%3E",
    "=1+1": "%3D1%2B1",
    "a/#": "a%2F%23",
    '{{ "x" }}': None,
}
SECRET = "whsec_" + base64.b64encode(bytes(range(232, 256))).decode()


def build_one_camera_settings(directory, **changes):
    """Build settings with one camera, and zones whose names need escaping."""
    settings = build_lane_settings(directory, 1, 4, f"tcp://127.0.0.1:{find_free_port()}")
    zones = tuple(Region(name, settings.area[0].outline) for name in TOPIC_LEVELS_BY_ZONE)
    return replace(settings, zone=zones, **changes)


def start_node(directory, settings):
    """Start the site's node with a fake camera, and return its process."""
    hub_key = keys.load_public_key(directory / settings.hub.data)
    node = NodeSettings(settings.hub.listen, hub_key, (CameraSettings("c"),), "n0")
    settings_file.save_settings(directory / "n0.toml", node)
    return start_fake_node(directory, [], "n0.toml", 0, "b")


def render_sensor_states(latest_payloads):
    """Return the state of each discovered sensor by name, as Home Assistant renders it."""

    def render_value(entry, topic):
        """Apply the entry's value template, if any, to the latest payload of `topic`."""
        if "value_template" not in entry:
            return latest_payloads.get(topic, b"").decode()
        values = json.loads(latest_payloads.get(topic, "{}"))
        return jinja2.Template(entry["value_template"]).render(value_json=values)

    latest_payloads = dict(latest_payloads)  # The client's thread keeps changing the original.
    states = {}
    for topic, payload in latest_payloads.items():
        if topic.startswith("homeassistant/"):
            config = json.loads(payload)
            is_online = all(
                render_value(entry, entry["topic"]) == "online" for entry in config["availability"]
            )
            state = render_value(config, config["state_topic"]) if is_online else "unavailable"
            states[config["name"]] = state
    return states


def test_mqtt_state_recovers_after_broker_and_hub_restarts(tmp_path, mosquitto, promtool):
    port = find_free_port()
    log_lines = []
    settings = build_one_camera_settings(tmp_path, mqtt=MqttSettings("127.0.0.1", port, topic="ff"))
    settings_file.create_settings_file(tmp_path / "site.toml", settings)

    def is_counting(latest_payloads):
        """Return whether every zone's sensor has a number."""
        states = render_sensor_states(latest_payloads)
        return all(states.get(f"{name} people", "").isdigit() for name in TOPIC_LEVELS_BY_ZONE)

    with ExitStack() as stack:
        hub = start_hub(tmp_path, log_lines)
        stack.callback(hub.stop)
        assert hub.ready_event.wait(120), log_lines
        node = start_node(tmp_path, settings)
        stack.callback(node.stop)
        with (
            run_broker(mosquitto, tmp_path, port),
            subscribe_to_all_topics(port) as (latest_payloads, _),
        ):
            wait_until(lambda: is_counting(latest_payloads), "zone counts")
            for name, level in list(TOPIC_LEVELS_BY_ZONE.items())[:3]:
                assert json.loads(latest_payloads[f"ff/zone/{level}"])["name"] == name
            topics = set(latest_payloads)
            assert len(render_sensor_states(latest_payloads)) == 1 + 4 * 2 + 2 + 2 * 2 + 1

        metrics = (
            ApiClient.from_admin_key(tmp_path / "hub-data").send_request("GET", "/metrics").body
        )
        result = subprocess.run([promtool, "check", "metrics"], input=metrics, capture_output=True)
        assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")
        assert b'floorflow_people{kind="zone",name="{{ \\"x\\" }}"}' in metrics

        with (
            run_broker(mosquitto, tmp_path, port),
            subscribe_to_all_topics(port) as (latest_payloads, messages),
        ):
            wait_until(
                lambda: is_counting(latest_payloads) and set(latest_payloads) == topics,
                "every topic to be published again",
            )
            hub.stop(kill=True)
            wait_until(
                lambda: latest_payloads["ff/availability"] == b"offline", "the offline message"
            )
            assert set(render_sensor_states(latest_payloads).values()) == {"unavailable"}
            values = [
                value
                for topic, payload in messages
                if topic.startswith("ff/zone")
                for value in json.loads(payload).values()
            ]
            assert not any(isinstance(value, list | dict) for value in values)

            # The hub restarts with one zone fewer, and no node.
            node.stop()
            # Until the last frames are stale, a restarted hub rightly reports them.
            time.sleep(MAX_FRAME_AGE_SECONDS + 1)
            settings_file.save_settings(
                tmp_path / "site.toml", replace(settings, zone=settings.zone[1:])
            )
            hub = start_hub(tmp_path, log_lines)
            stack.callback(hub.stop)
            wait_until(
                lambda: latest_payloads["ff/availability"] == b"online", "the online message"
            )
            assert render_sensor_states(latest_payloads)["a/# people"] == "unavailable"
            wait_until(
                lambda: len(latest_payloads) == len(topics) - 3,
                "the removed zone's topics to be cleared",
            )
            assert "ff/zone/%3Cscript%3E" not in latest_payloads
            assert (
                b"floorflow_people{"
                not in ApiClient.from_admin_key(tmp_path / "hub-data")
                .send_request("GET", "/metrics")
                .body
            )
            hub.stop()
            wait_until(
                lambda: latest_payloads["ff/availability"] == b"offline", "the offline message"
            )


def test_mqtt_reports_certificate_and_password_errors_over_tls(tmp_path, mosquitto):
    port = find_free_port()
    pem_path = ServerCertificate(HubSettings(data="broker"), tmp_path).certificate_path
    subprocess.run(["mosquitto_passwd", "-c", "-b", tmp_path / "users", "hub", "right"], check=True)
    options = f"certfile {pem_path}\nkeyfile {pem_path}\npassword_file users"
    mqtt = {"host": "127.0.0.1", "port": port, "tls": True, "username": "hub"}
    with (
        run_broker(mosquitto, tmp_path, port, options),
        run_hub_in_thread(
            SiteSettings(hub=LOOPBACK_HUB_SETTINGS), tmp_path, is_analysis_enabled=False
        ) as hub,
    ):
        admin = ApiClient.from_admin_key(hub.data_directory)
        for change, expected_problem in (
            ({"password": "right"}, "is not trusted"),
            ({"ca": "absent.pem"}, "cannot be read"),
            ({"ca": str(pem_path)}, None),  # The password is kept.
            ({"ca": str(pem_path), "password": "wrong"}, "Not authorized"),
        ):
            admin.call_api("PUT", "/setup/mqtt", mqtt | change)
            wait_until(
                lambda expected=expected_problem: (
                    str(expected) in str(admin.get_json("/health")["mqtt"]["problem"])
                ),
                f"the MQTT problem to be {expected_problem!r}",
            )
        assert "password" not in admin.get_json("/setup/feeds")["mqtt"]


def verify_post(post, secret=SECRET):
    """Verify a POST with the manual's example code, and return its type and alert kind."""
    manual = {}
    exec(extract_code_blocks("guide/integrate.md", "python")[0], manual)
    with pytest.raises(WebhookVerificationError):
        manual["verify_message"](post.headers, post.body + b" ", secret)
    message = manual["verify_message"](post.headers, post.body, secret)
    return message["type"], message["data"].get("kind")


def post_test_message(secret):
    """Send a test message signed with `secret`, and return the POST as received."""
    with run_webhook_receiver() as server:
        message = webhooks.build_message("a", "test", SiteSettings(name="Café"), 0)
        assert webhooks.post_message(WebhookSettings("a", server.url, secret), message) is None
        return server.posts[0]


@pytest.mark.parametrize("key_length", [24, 31, 32, 64])
@pytest.mark.parametrize("stripped_padding", ["", "="])
def test_webhook_signature_verifies_with_reference_library(key_length, stripped_padding):
    encoded_key = base64.b64encode(bytes(range(256 - key_length, 256))).decode()
    secret = "whsec_" + encoded_key.rstrip(stripped_padding)
    assert verify_post(post_test_message(secret), secret) == ("test", None)


@pytest.mark.parametrize("secret", ["0123456789abcdef" * 3, "a pass phrase, für uns"])
def test_webhook_plain_secret_verifies_with_reference_library(secret):
    assert verify_post(post_test_message(secret), secret) == ("test", None)


@pytest.mark.parametrize(
    "secret", ["0123456789abcdef" * 3, "whsec_this is not base64", "whsec_" + "A" * 17]
)
def test_webhook_signs_with_secret_text_unless_it_is_whsec_base64(secret):
    post = post_test_message(secret)
    prefix = f"{post.headers['webhook-id']}.{post.headers['webhook-timestamp']}."
    digest = hmac.digest(secret.encode(), prefix.encode() + post.body, "sha256")
    assert post.headers["webhook-signature"] == f"v1,{base64.b64encode(digest).decode()}"


def test_webhook_receives_alerts_in_order_after_failures_and_restart(tmp_path):
    clock = SimulatedClock(SIMULATED_START_TIME)
    settings = build_one_camera_settings(
        tmp_path, alert=(AlertRule("Anyone", "a/#", people=0, hold=1),), camera_hold=1
    )
    with run_webhook_receiver() as failing_receiver:
        failing_receiver.status = 302
        webhook = WebhookSettings("control room", failing_receiver.url, SECRET)
        with open_simulated_hub(replace(settings, webhook=(webhook,)), tmp_path, clock) as hub:
            admin = SteppingAdminClient(hub)
            response = admin.call_api("POST", "/setup/webhook/test", name=webhook.name)
            assert response["problem"] == "it answered 302"
            assert verify_post(failing_receiver.posts.pop(0)) == ("test", None)
            wait_until(
                lambda: len(failing_receiver.posts) > 1,
                "a retry of the camera alert",
                on_poll=lambda: run_simulated_step(hub, has_frames=False),
            )
            wait_until(
                lambda: [alert["place"] for alert in admin.get_json("/now")["alerts"]] == ["a/#"],
                "the occupancy alert to replace the camera alert",
                on_poll=lambda: run_simulated_step(hub),
            )
            assert len(admin.get_json("/alerts")) == 2
            assert admin.get_json("/health")["webhooks"][webhook.name]["waiting"] >= 3
    assert len({post.headers["webhook-id"] for post in failing_receiver.posts}) == 1

    with run_webhook_receiver() as receiver:
        settings = replace(settings, camera_hold=60, webhook=(replace(webhook, url=receiver.url),))
        with open_simulated_hub(settings, tmp_path, clock) as hub:
            admin = SteppingAdminClient(hub)
            wait_until(
                lambda: admin.get_json("/health")["webhooks"][webhook.name]["waiting"] == 0,
                "the stored messages to be delivered",
                on_poll=lambda: run_simulated_step(hub),
            )
            admin.call_api("DELETE", "/setup/alert", name="Anyone")
            wait_until(
                lambda: verify_post(receiver.posts[-1]) == ("alert.closed", "occupancy"),
                "the occupancy alert to close",
                on_poll=lambda: run_simulated_step(hub),
            )
    assert (
        failing_receiver.posts[0].headers["webhook-id"] == receiver.posts[0].headers["webhook-id"]
    )
    assert failing_receiver.posts[0].body == receiver.posts[0].body
    events = [verify_post(post) for post in receiver.posts]
    for expected_kind in ("camera", "occupancy"):
        event_types = [event_type for event_type, kind in events if kind == expected_kind]
        assert event_types == ["alert.opened", "alert.closed"]
    for path in hub.data_directory.glob("floorflow.db*"):
        assert SECRET.encode() not in path.read_bytes()


@pytest.mark.parametrize("age_seconds", [60, 2 * 86400])
def test_webhook_drops_failing_message_only_after_one_day(age_seconds):
    with run_webhook_receiver() as receiver:
        receiver.status = 500
        settings = SiteSettings(webhook=(WebhookSettings("a", receiver.url, SECRET),))
        message = webhooks.build_message("a", "test", settings, 0)
        dispatcher = webhooks.WebhookDispatcher(settings, [message])
        wait_until(
            lambda: dispatcher.get_statuses()["a"].problem,
            "a failed attempt",
            on_poll=lambda: dispatcher.dispatch_messages(age_seconds, 0),
        )
        assert dispatcher.get_statuses()["a"].waiting == (age_seconds < 86400)
