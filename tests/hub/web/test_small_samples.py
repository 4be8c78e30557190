"""Tests that the API serves the waits of fewer than five people only with the points permission."""

import pytest

from floorflow_hub.analytics.counting.metrics import FlowMetrics, QueueMetrics
from floorflow_hub.storage.counts import save_flow_metrics
from floorflow_hub.storage.database import open_hub_database
from floorflow_sim.harness.lane_site import build_lane_settings
from support.lanes import get_timestamp_minutes_ago
from support.web import ApiClient, run_hub_in_thread


@pytest.mark.parametrize(("has_points", "expected"), [(False, None), (True, 123.25)])
def test_api_withholds_small_sample_without_points_permission(tmp_path, has_points, expected):
    start = get_timestamp_minutes_ago(5)
    query = {"start": start, "end": start + 60, "name": "queue 0"}
    waits = [123.25] * 3
    metrics = QueueMetrics("queue 0", start, 1, 2, 3, 4, 0, 0, *waits, 4, False, None, b"")
    with run_hub_in_thread(build_lane_settings(tmp_path, 1, 60), tmp_path) as hub:
        with open_hub_database(hub.data_directory, is_writable=True) as database, database.atomic():
            save_flow_metrics(database, 60, [FlowMetrics([], [], [metrics])])
        admin = ApiClient.from_admin_key(hub.data_directory)
        client = admin.create_user_client("viewer", points=has_points)
        (row,) = client.get_json("/figures/queues", **query)["rows"]
        assert (row["served"], row["mean_wait"]) == (4, expected)
        (row,) = client.get_json("/figures/queues", **query, small_samples="false")["rows"]
        assert (row["served"], row["mean_wait"]) == (4, None)
        export = client.send_request("GET", "/api/v1/export/queues", **query)
        assert export.status == 200
        assert (b"123.25" in export.body) == has_points
