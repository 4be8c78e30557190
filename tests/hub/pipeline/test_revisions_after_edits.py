"""Late frames of periods that were stored before a rename, a swap and a redraw."""

from msgspec.structs import replace

from floorflow_hub.application import open_pipeline
from floorflow_sim.harness.deliveries import build_utc_delivery, commit_delivery, finalize_periods
from floorflow_sim.harness.lane_site import build_lane_settings
from floorflow_sim.harness.simulated_clock import SimulatedClock
from support.lanes import SIMULATED_START_TIME, build_lane_batch


def count_with_edit(directory, *, is_late):
    """Return the rows of four periods. After the third, the line and both nodes are edited."""
    settings = build_lane_settings(directory, 2, 20)
    line = settings.line[1]
    settings = replace(settings, line=(line,), zone=(), queue=())
    edited_line = replace(line, name="door", ends=((6, 0), (6, 5.9)), swapped=True)
    first_node, second_node = settings.node
    edited_nodes = replace(first_node, name="n1"), replace(second_node, name="n0")
    clock = SimulatedClock(SIMULATED_START_TIME)
    with open_pipeline(settings, directory, "cameras", clock) as pipeline:

        def deliver_frames(node_name, since, until):
            batch = build_lane_batch(SIMULATED_START_TIME + since, SIMULATED_START_TIME + until)
            commit_delivery(pipeline, node_name, build_utc_delivery([batch], clock.utc_time))

        for second in range(0, 90, 5):
            if second == 70:
                stored_count = pipeline.database.table("lines").count
                pipeline.apply_settings(replace(settings, line=(edited_line,), node=edited_nodes))
            clock.advance_time(5)
            first_name, second_name = ("n0", "n1") if second < 70 else ("n1", "n0")
            deliver_frames(first_name, second, second + 5)
            if not (is_late and 5 <= second < 70):
                deliver_frames(second_name, 0, second + 5)
            finalize_periods(pipeline)
        assert stored_count >= 2
        revised_names = {row["name"] for row in pipeline.database.table("revisions").rows}
        assert ("door" in revised_names) == is_late
        return list(pipeline.database.table("lines").rows)


def test_late_frames_give_timely_rows_when_names_change_in_between(tmp_path):
    expected_rows = count_with_edit(tmp_path / "timely", is_late=False)
    assert [(row["name"], row["version"]) for row in expected_rows] == [
        ("door", version) for version in (1, 1, 1, 2)
    ]
    assert count_with_edit(tmp_path / "late", is_late=True) == expected_rows
