"""The API of a hub with stored metrics: fuzzed from its OpenAPI document, and under load."""

import os
from contextlib import closing

import jsonschema_rs
import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given
from hypothesis import settings as hypothesis_settings
from msgspec.structs import replace
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance

from floorflow_common import settings_file
from floorflow_hub.application import open_hub
from floorflow_hub.core.settings import BehaviourSettings
from floorflow_hub.storage.database import open_hub_database
from floorflow_hub.storage.queries.definitions import TABLE_DEFINITIONS
from floorflow_hub.web import client
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.harness.load_generator import NodeLoadGenerator, run_dashboard_clients
from floorflow_sim.harness.processes import find_free_port, start_hub
from support.commands import wait_until
from support.lanes import deliver_lane_frames, get_timestamp_minutes_ago
from support.web import ApiClient, run_hub_in_thread, run_webhook_receiver

FUZZ_EXAMPLE_COUNT = int(os.environ.get("FLOORFLOW_API_FUZZ", 6))


def store_history(config_directory, minute_count=6):
    """Store recent one-minute periods of one lane, and return the settings and the first start."""
    settings = build_lane_settings(config_directory, 1, 60)
    start = get_timestamp_minutes_ago(minute_count)
    with open_hub(settings, config_directory) as hub:
        deliver_lane_frames(hub, start, start + 60 * (minute_count - 1) + 1)
        wait_until(lambda: hub.is_idle, "the periods and their analysis", on_poll=hub.run_iteration)
    return settings, start


def test_api_conforms_to_schema_without_server_errors_under_fuzzing(tmp_path):
    settings, start = store_history(tmp_path)
    status_classes = set()
    valid_query = {"start": str(start), "end": str(start + 120), "area": "room 0", "node": "n0"}
    with run_hub_in_thread(settings, tmp_path) as hub, run_webhook_receiver() as receiver:
        admin = ApiClient.from_admin_key(hub.data_directory)
        schema = schemathesis.openapi.from_dict(admin.get_json("/openapi.json"))
        base_url = f"http://127.0.0.1:{client.read_server_addresses(hub.data_directory).own_port}"
        # The hub connects to the addresses in these bodies, so they must name this test's server.
        body_overrides = {
            "/api/v1/setup/webhook": {"url": receiver.url},
            "/api/v1/setup/mqtt": {"host": "127.0.0.1", "port": receiver.server_port},
        }

        def send_case(case):
            if case.path in body_overrides and case.method.upper() in ("POST", "PUT"):
                body = case.body if isinstance(case.body, dict) else {}
                case.body = body | body_overrides[case.path]
            checks = [not_a_server_error, response_schema_conformance]
            response = case.call_and_validate(base_url, headers=admin.headers, checks=checks)
            status_classes.add((case.operation.label, response.status_code // 100))

        operations = [result.ok() for result in schema.get_all_operations()]
        assert body_overrides.keys() <= {operation.path for operation in operations}
        for operation in sorted(operations, key=lambda operation: operation.method != "get"):
            for mode in GenerationMode:

                @hypothesis_settings(
                    max_examples=FUZZ_EXAMPLE_COUNT,
                    phases=[Phase.generate],
                    suppress_health_check=list(HealthCheck),
                )
                @given(operation.as_strategy(mode))
                def fuzz_operation(case):
                    send_case(case)
                    # Random text is never a valid time or area, so no SQL would otherwise run.
                    if isinstance(case.query, dict) and (keys := valid_query.keys() & case.query):
                        case.query |= {key: valid_query[key] for key in keys}
                        send_case(case)

                if mode.is_positive or operation.query or operation.body:
                    fuzz_operation()
        assert admin.get_json("/health")["disk"]["is_writable"]
    get_labels = {operation.label for operation in operations if operation.method == "get"}
    successful_labels = {label for label, status_class in status_classes if status_class == 2}
    assert successful_labels >= get_labels - {"GET /api/v1/plan"}


def test_figure_rows_match_their_schemas_with_and_without_valence(tmp_path):
    settings, start = store_history(tmp_path)
    for has_valence in (False, True):
        behaviour = BehaviourSettings(valence=has_valence, purpose="testing")
        with run_hub_in_thread(replace(settings, behaviour=behaviour), tmp_path) as hub:
            admin = ApiClient.from_admin_key(hub.data_directory)
            schemas = admin.get_json("/openapi.json")["components"]["schemas"]
            for table_name in TABLE_DEFINITIONS:
                schema = schemas[f"{table_name.title()}Row"]
                rows = admin.get_json(f"/figures/{table_name}", start=start - 60)["rows"]
                assert rows[0]["coverage"] == 0
                for row in rows:
                    jsonschema_rs.validate(schema, row)
                    assert list(row) == list(schema["properties" if has_valence else "required"])


def test_figures_are_paginated_with_coverage_and_match_export_and_tally(tmp_path):
    settings, start = store_history(tmp_path)
    with run_hub_in_thread(settings, tmp_path) as hub:
        admin = ApiClient.from_admin_key(hub.data_directory)
        time_range = {"start": start - 60, "end": start + 180}
        rows = admin.get_json("/figures/counts", name="line 0.1", **time_range)["rows"]
        assert [row["coverage"] for row in rows] == pytest.approx([0, 1, 1, 1], abs=0.02)
        assert rows[0]["in"] is None
        assert [row["in"] for row in rows[2:]] == pytest.approx([61, 61], abs=2)
        last_page = admin.get_json("/figures/counts", offset=4, **time_range)
        assert last_page == {"rows": rows, "next": None}
        export = admin.send_request("GET", "/api/v1/export/counts", name="line 0.1", **time_range)
        exported_counts = [line.split(",")[3] for line in export.body.decode().splitlines()[1:]]
        assert exported_counts == [str(row["in"] or "") for row in rows]
        tally = {"line": "line 0.1", "end": rows[3]["end"], "inward": 120, "outward": 96}
        error = admin.call_failing_api("POST", "/tallies", tally | {"start": str(start + 1)})
        assert "whole periods" in error
        admin.call_api("POST", "/tallies", tally | {"start": rows[2]["start"]})
        (comparison,) = admin.get_json("/tallies")
        assert comparison["counted_in"] == rows[2]["in"] + rows[3]["in"]
        assert comparison["coverage"] == 1

        admin.call_api("DELETE", "/setup/line", name="line 0.1")
        assert admin.get_json("/figures/counts", name="line 0.1", **time_range)["rows"] == rows


def test_hub_drops_no_frames_with_twenty_open_dashboards(tmp_path, request):
    settings = build_lane_settings(tmp_path, 7, 3, f"tcp://127.0.0.1:{find_free_port()}")
    settings_file.create_settings_file(tmp_path / "site.toml", settings)
    log_lines = []
    hub = start_hub(tmp_path, log_lines)
    request.addfinalizer(hub.stop)
    assert hub.ready_event.wait(120), log_lines
    data_directory = tmp_path / settings.hub.data
    admin = ApiClient.from_admin_key(data_directory)

    def load_coverages_and_gap_count():
        with open_hub_database(data_directory, is_writable=False) as database:
            query = "SELECT coverage FROM periods ORDER BY start"
            return [row[0] for row in database.execute(query)], database.table("gaps").count

    with (
        closing(NodeLoadGenerator(settings, tmp_path)) as load_generator,
        run_dashboard_clients(data_directory, settings, 20) as latencies,
    ):
        wait_until(
            lambda: len(load_coverages_and_gap_count()[0]) >= 5 and len(latencies) > 300,
            "5 periods and 300 dashboard responses",
            on_poll=lambda: [load_generator.run_iteration() for _ in range(20)],
        )
        cameras = admin.get_json("/health")["cameras"]
        coverages, gap_count = load_coverages_and_gap_count()
    assert (set(coverages[2:]), gap_count) == ({1}, 0)
    assert {(round(camera["rate"]), camera["dropped"]) for camera in cameras} == {(15, 0)}
