"""The output of `floorflow-edge detect`, and the commands' errors for invalid input."""

import csv

import numpy as np
import pytest
from PIL import Image

from floorflow_sim.rendering.ray_caster import render_empty_floor
from support.commands import run_command, run_failing_command
from support.depth import DEFAULT_RIG, INTRINSICS_ARGUMENT, render_depth_frame, save_pngs


def test_detect_reads_pngs_in_numeric_order_and_skips_other_files(tmp_path):
    frames = [render_depth_frame([(0, 3)], seed=seed) for seed in (10, 9)]
    directory = save_pngs(tmp_path / "frames", frames)
    (directory / "._9.png").write_bytes(b"macOS metadata")
    (directory / "notes.txt").write_text("camera 1")
    (directory / "=1+1.PNG").write_bytes((directory / "9.png").read_bytes())
    output_path = tmp_path / "out.csv"
    run_command(
        "edge", "detect", directory, "--out", output_path, "--intrinsics", INTRINSICS_ARGUMENT
    )
    header, *rows = csv.reader(output_path.read_text().splitlines())
    assert header == ["frame", "x", "y", "score"]
    assert [row[0] for row in rows] == ["9", "10", "'=1+1"]
    assert np.array(rows)[:, 1:3].astype(float) == pytest.approx(np.array([(0, 3)] * 3), abs=0.15)


@pytest.mark.parametrize(
    ("source", "intrinsics", "expected"),
    [
        ("absent", INTRINSICS_ARGUMENT, "does not exist"),
        ("empty_directory", INTRINSICS_ARGUMENT, "no PNG files"),
        ("frames", None, "intrinsics"),
        ("frames", "1,2,3", "FX,FY,CX,CY"),
        ("frames", "900,900,640,360", "centre outside"),
        ("empty.png", INTRINSICS_ARGUMENT, "is empty"),
        ("gray.png", INTRINSICS_ARGUMENT, "8-bit"),
        ("rgb.png", INTRINSICS_ARGUMENT, "colour"),
        ("mixed_sizes", INTRINSICS_ARGUMENT, "not the size"),
    ],
)
def test_detect_rejects_invalid_input_and_keeps_old_output(tmp_path, source, intrinsics, expected):
    (tmp_path / "empty_directory").mkdir()
    (tmp_path / "empty.png").touch()
    Image.new("L", (424, 240)).save(tmp_path / "gray.png")
    Image.new("RGB", (424, 240)).save(tmp_path / "rgb.png")
    frames = [render_depth_frame([])]
    save_pngs(tmp_path / "frames", frames)
    Image.new("I;16", (500, 240)).save(save_pngs(tmp_path / "mixed_sizes", frames) / "1.png")
    (tmp_path / "out.csv").write_text("old output")
    original_paths = set(tmp_path.iterdir())
    options = ["--intrinsics", intrinsics] if intrinsics else []
    assert expected in run_failing_command(
        "edge", "detect", source, "--out", "out.csv", *options, cwd=tmp_path
    )
    assert (tmp_path / "out.csv").read_text() == "old output"
    assert set(tmp_path.iterdir()) == original_paths


@pytest.mark.parametrize(
    ("edit_text", "expected"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text.replace("hub_key", "hubkey"), "did you mean `hub_key`"),
        (lambda text: text.replace("tcp://", ""), "an address like"),
        (lambda text: text + "mount = {height = 320, tilt = 45}\n", "camera[1].mount.height"),
        (lambda text: text + "mount = {height = 3}\n", "missing setting `tilt`"),
        (lambda text: 'provider = "gpu"\n' + text, "provider"),
        (lambda text: 'model = "absent.onnx"\n' + text, "absent.onnx does not exist"),
        (lambda text: text + "fps = 0\n", "camera[1].fps"),
        (lambda text: text + "fps =\n", "line"),
        (lambda text: text + 'source = "absent.db3"\n', "absent.db3 does not exist"),
    ],
)
def test_run_rejects_invalid_setting(tmp_path, silent_hub, edit_text, expected):
    valid_text = f'hub = "{silent_hub}"\nhub_key = "{"a" * 64}"\n[[camera]]\nname = "left"\n'
    (tmp_path / "node.toml").write_text(edit_text(valid_text))
    assert expected in run_failing_command("edge", "run", cwd=tmp_path)


def test_detect_uses_specified_mount_when_floor_has_no_depth(tmp_path):
    frame = render_depth_frame([(0.5, 3)])
    frame.depth[frame.depth > 850 * render_empty_floor(DEFAULT_RIG).depth] = 0
    directory = save_pngs(tmp_path / "frames", [frame])
    output_path = tmp_path / "out.csv"
    arguments = "detect", directory, "--intrinsics", INTRINSICS_ARGUMENT, "--out", output_path
    assert "no floor is in view" in run_failing_command("edge", *arguments)
    assert "`tilt`" in run_failing_command("edge", *arguments, "--height", 3.2)
    stdout = run_command("edge", *arguments, "--height", 3.2, "--tilt", 45, "--roll", 4)
    assert "3.20 m high, 45.0 degrees down, rolled 4.0" in stdout
    (row,) = np.loadtxt(output_path, delimiter=",", skiprows=1, ndmin=2)
    assert row[1:3] == pytest.approx((0.5, 3), abs=0.1)


def test_commands_report_missing_settings_file_or_option(tmp_path):
    assert "node.toml: No such file" in run_failing_command("edge", "run", cwd=tmp_path)
    assert "--out" in run_failing_command("edge", "detect", "frames")
