"""Revised rows on MQTT and webhooks, and late cameras in the API."""

import json

from msgspec.structs import replace

from floorflow_hub.core.settings import MqttSettings, WebhookSettings
from floorflow_hub.pipeline.site_pipeline import REVISION_FEED_INTERVAL_SECONDS
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.harness.processes import find_free_port
from support.commands import wait_until
from support.lanes import (
    SIMULATED_START_TIME,
    deliver_lane_frames,
    finalize_pending_periods,
    open_simulated_hub,
)
from support.mqtt import run_broker, subscribe_to_all_topics
from support.web import SteppingAdminClient, run_webhook_receiver

START = SIMULATED_START_TIME - 60
SECRET = "a secret for this test"


def test_feeds_report_revised_rows_when_late_node_delivers(tmp_path, mosquitto):
    port = find_free_port()
    with run_webhook_receiver() as receiver, run_broker(mosquitto, tmp_path, port):
        settings = replace(
            build_lane_settings(tmp_path, 2, 20),
            mqtt=MqttSettings("127.0.0.1", port, topic="ff"),
            webhook=(WebhookSettings("hook", f"http://127.0.0.1:{receiver.server_port}", SECRET),),
        )
        with (
            subscribe_to_all_topics(port) as (payloads, _),
            open_simulated_hub(settings, tmp_path) as hub,
        ):
            client = SteppingAdminClient(hub)
            deliver_lane_frames(hub, START, START + 21, "n0")
            deliver_lane_frames(hub, START, START + 5, "n1")
            for _ in range(2):
                finalize_pending_periods(hub)
                hub.clock.advance_time(REVISION_FEED_INTERVAL_SECONDS)
            wait_until(lambda: "ff/alerts" in payloads, "a connection", on_poll=hub.run_iteration)
            for path in ("/health", "/now"):
                late_cameras = client.get_json(path)["late_cameras"]
                assert {c["name"]: c["since"] - START for c in late_cameras} == {
                    "n0/c": 21,
                    "n1/c": 5,
                }

            deliver_lane_frames(hub, START + 5, START + 21, "n1")
            revision_time = hub.clock.utc_time
            finalize_pending_periods(hub)

            def run_one_second():
                hub.clock.advance_time(1)
                hub.run_iteration()

            wait_until(
                lambda: receiver.posts and "ff/revisions" in payloads,
                "both feeds",
                on_poll=run_one_second,
            )
            query = "SELECT inward, outward FROM lines WHERE name = 'line 0.1' AND start = ?"
            ((inward, outward),) = hub.pipeline.database.execute(query, [START])
    message = json.loads(receiver.posts[0].body)
    assert message["type"] == "figures.revised"
    assert message["data"]["rows"] == json.loads(payloads["ff/revisions"])["rows"]
    rows = {row["name"]: row for row in message["data"]["rows"]}
    assert rows["line 0.1"] == {
        "kind": "line",
        "name": "line 0.1",
        "start": START,
        "period": 20,
        "coverage": 1,
        "counts": {"inward": inward, "outward": outward},
        "revision": 1,
        "revised": revision_time,
    }
    assert rows["queue 0"]["counts"].keys() == {"peak", "served", "left", "lost"}
