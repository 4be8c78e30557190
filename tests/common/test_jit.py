"""The on-disk kernel cache after an edit, after a power loss and on a full disk."""

import errno
import importlib
import subprocess
import sys
from pathlib import Path

import pytest

from floorflow_common import jit

SOURCES = {
    "cached_constants": "from typing import NamedTuple\nFACTOR = 2\nOFFSET = 0\n"
    "class Pair(NamedTuple):\n    first: int\n    second: int\n",
    "cached_callee": "import cached_constants\nfrom floorflow_common.jit import jit_kernel\n"
    "@jit_kernel\ndef scale_value(value):\n    return cached_constants.FACTOR * value\n",
    "cached_kernel": "from cached_callee import jit_kernel, scale_value\n"
    "from cached_constants import OFFSET\n"
    "@jit_kernel\ndef double_first(pair):\n    return scale_value(pair.first) + OFFSET\n",
}


@pytest.fixture
def run_kernel(tmp_path, monkeypatch):
    """Return a function that calls a kernel as a new process would: (result, cache hit count)."""
    for name, source in SOURCES.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "cache"))

    def import_and_call():
        constants, _, module = map(importlib.import_module, SOURCES)
        result = module.double_first(constants.Pair(21, 5))
        for name in SOURCES:
            del sys.modules[name]
        return result, sum(module.double_first.stats.cache_hits.values())

    return import_and_call


@pytest.mark.parametrize(
    "corrupt_bytes",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: bytes(len(data)),
        lambda data: data[:500] + bytes(4096) + data[4596:],
    ],
    ids=["empty", "truncated", "zeroed", "one block zeroed"],
)
def test_kernel_recompiles_once_after_cache_file_is_corrupted(run_kernel, tmp_path, corrupt_bytes):
    assert [run_kernel(), run_kernel()] == [(42, 0), (42, 1)]
    (cache_path,) = tmp_path.rglob("cached_kernel.*.nbc")
    cache_path.write_bytes(corrupt_bytes(cache_path.read_bytes()))
    assert [run_kernel(), run_kernel()] == [(42, 0), (42, 1)]


@pytest.mark.parametrize(
    ("module_name", "old_text", "new_text", "expected"),
    [
        ("cached_callee", "* value", "+ value", (23, 0)),
        ("cached_constants", "FACTOR = 2", "FACTOR = 3", (63, 0)),
        ("cached_constants", "OFFSET = 0", "OFFSET = 1", (43, 0)),
        ("cached_constants", "first: int\n    second", "second: int\n    first", (10, 0)),
        ("cached_kernel", "@jit_kernel", "# A comment.\n@jit_kernel", (42, 1)),
    ],
)
def test_kernel_recompiles_only_if_edit_affects_its_code(
    run_kernel, tmp_path, module_name, old_text, new_text, expected
):
    run_kernel()
    (tmp_path / f"{module_name}.py").write_text(SOURCES[module_name].replace(old_text, new_text))
    assert run_kernel() == expected


@pytest.mark.parametrize(("variables", "hit_count"), [({}, 1), ({"NUMBA_CPU_NAME": "generic"}, 0)])
def test_new_process_loads_kernel_only_on_same_processor(
    run_kernel, tmp_path, monkeypatch, variables, hit_count
):
    run_kernel()
    for name, value in {"NUMBA_CACHE_DIR": str(tmp_path / "cache"), **variables}.items():
        monkeypatch.setenv(name, value)
    script = (
        "from cached_constants import Pair; from cached_kernel import double_first as kernel\n"
        "print(kernel(Pair(21, 5)), kernel.stats.cache_hits.total())"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert output == f"42 {hit_count}\n"


def test_kernel_runs_and_leaves_no_file_on_full_disk(run_kernel, tmp_path, monkeypatch):
    def write_partially(path, _):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_partially)
    assert run_kernel() == (42, 0)
    assert list(tmp_path.glob("cache/*/*")) == []


def test_kernel_runs_uncached_when_no_cache_directory_is_writable(monkeypatch):
    def raise_read_only_error(_):
        """Fail as on a read-only file system."""
        raise OSError("Read-only file system")

    monkeypatch.setattr("numba.core.caching._CacheLocator.ensure_cache_path", raise_read_only_error)
    assert jit.jit_kernel(lambda value: value + 1)(1) == 2
