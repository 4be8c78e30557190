"""Live figures of a site with several camera groups, and the caches that their clients share."""

from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np
import pytest

from floorflow_sim.harness.pipeline_site import (
    ROOM_SPACING_METERS,
    PipelineSite,
    build_two_room_settings,
    simulate_frames,
)
from floorflow_sim.harness.simulated_clock import SimulatedClock

START_TIME = 1_800_000_000


def run_nodes(site: PipelineSite, second_count: int, name_prefix: str = "") -> None:
    """Deliver and track `second_count` seconds of the nodes whose names have `name_prefix`."""
    for _ in range(second_count):
        site.clock.advance_time(1)
        now = site.clock.utc_time
        for node in site.settings.node:
            if node.name.startswith(name_prefix):
                site.spools[node.key] += simulate_frames(node.name, now - 1, now)
                site.deliver_frames(node)
        while site.pipeline.run_live_step():
            pass


@pytest.fixture
def site(tmp_path: Path) -> Iterator[PipelineSite]:
    with PipelineSite(tmp_path, build_two_room_settings(60), SimulatedClock(START_TIME)) as site:
        run_nodes(site, 6)
        yield site


def test_encode_positions_equals_current_positions_after_each_step(site: PipelineSite) -> None:
    encodings = set()
    for _ in range(3):
        run_nodes(site, 1)
        encoded = site.pipeline.encode_positions()
        positions = site.pipeline.get_positions()
        assert site.pipeline.encode_positions() is encoded
        assert msgspec.json.decode(encoded) == positions.round(2).tolist()
        assert (np.diff(positions[:, 0]) >= 0).all()
        assert set((positions[:, 1] / ROOM_SPACING_METERS).round()) == {0, 1}
        encodings.add(bytes(encoded))
    assert len(encodings) == 3


def test_encode_positions_returns_none_when_frames_stop(site: PipelineSite) -> None:
    assert site.pipeline.encode_positions() is not None
    site.clock.advance_time(10)
    assert site.pipeline.encode_positions() is None


def test_live_area_coverage_omits_only_the_silent_group(site: PipelineSite) -> None:
    run_nodes(site, 8, name_prefix="a")
    areas = site.pipeline.live_tracker.build_snapshot(site.clock.utc_time).areas
    assert areas["room a"].coverage == 1
    assert not areas["room b"].coverage
    assert areas["site"].coverage == pytest.approx(3 / 5, abs=0.05)
