"""Shared pytest hooks, and fixtures that skip a test when an optional dependency is missing."""

import os
import shutil
import socket
from pathlib import Path

import pytest
from hypothesis import settings

# No deadline: a kernel's first call compiles it.
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
SLOW_FILE_STEMS = {"test_api", "test_demo", "test_rare_events", "test_training", "test_unattended"}


def pytest_collection_modifyitems(items):
    """Run the slowest files first to balance the workers, and mark the tests that use real data."""
    items.sort(key=lambda item: item.path.stem not in SLOW_FILE_STEMS)
    for item in items:
        if "real_data" in item.fixturenames:
            item.add_marker("real_data")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """Report a skipped test as failed if FLOORFLOW_NO_SKIPS is set."""
    report = yield
    if report.skipped and os.environ.get("FLOORFLOW_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"FLOORFLOW_NO_SKIPS is set, but the test skipped: {report.longrepr[2]}"
    return report


@pytest.fixture(scope="session")
def real_data():
    """The directory of real datasets, from FLOORFLOW_DATA."""
    if not os.environ.get("FLOORFLOW_DATA"):
        pytest.skip("FLOORFLOW_DATA is not set to the directory of real data")
    return Path(os.environ["FLOORFLOW_DATA"]).resolve()


@pytest.fixture(scope="session")
def rs():
    """The pyrealsense2 module."""
    return pytest.importorskip(
        "pyrealsense2", reason="pyrealsense2 needs libusb-1.0-0", exc_type=ImportError
    )


@pytest.fixture(scope="session")
def mesh_cast():
    """Body meshes of people, for rendering."""
    body_meshes = pytest.importorskip(
        "floorflow_sim.rendering.body_meshes", reason="needs the train extra"
    )
    return body_meshes.generate_mesh_people(300, 0)


def require_executable(name, search_path=None):
    """Return the path of the executable `name`, or skip the test if it is not installed."""
    path = shutil.which(name, path=search_path)
    if path is None:
        pytest.skip(f"{name} is not on the PATH")
    return path


@pytest.fixture(scope="session")
def chromium():
    return require_executable("chromium")


@pytest.fixture(scope="session")
def strace():
    return require_executable("strace")


@pytest.fixture(scope="session")
def mosquitto():
    return require_executable("mosquitto", f"{os.environ['PATH']}:/usr/sbin")


@pytest.fixture(scope="session")
def promtool():
    return require_executable("promtool")


@pytest.fixture
def silent_hub():
    """The address of a loopback port that is bound but not listening, so no hub responds."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{bound_socket.getsockname()[1]}"


@pytest.fixture(scope="session")
def systemd_analyze():
    return require_executable("systemd-analyze")
