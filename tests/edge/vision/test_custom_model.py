"""User-supplied ONNX models, built here from the specification in docs/reference/detector.md."""

import csv

import onnx
import onnx.parser
import pytest

from floorflow_common.errors import InputError
from floorflow_edge.vision.detection.detector import PersonDetector
from support.commands import run_command, run_failing_command
from support.depth import DEFAULT_RIG, INTRINSICS_ARGUMENT, render_depth_frame, save_pngs

# Scores 1, with zero offsets, wherever the height channel exceeds a threshold.
HEIGHT_THRESHOLD_GRAPH = """
    height_channel = Constant<value = int64[1] {12}>()
    heights = Gather<axis = 1>(grid, height_channel)
    max_heights = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(heights)
    threshold = Constant<value = float {0.72}>()
    is_tall = Greater(max_heights, threshold)
    score = Cast<to = 1>(is_tall)
    offset = Sub(score, score)
    heat = Concat<axis = 1>(score, offset, offset)
"""


def save_model(
    path,
    graph=HEIGHT_THRESHOLD_GRAPH,
    inputs="float[1, 16, h, w] grid",
    outputs="float[a, b, c, d] heat",
):
    """Save a model that is written in ONNX's textual syntax, and return `path`."""
    header = '<ir_version: 10, opset_import: ["" : 17]>'
    text = f"{header} custom ({inputs}) => ({outputs}) {{{graph}}}"
    onnx.save(onnx.parser.parse_model(text), path)
    return path


def run_detect(directory, *options, runner=run_command):
    """Run `detect` in `directory` on one frame of a person at (0.5, 3), writing out.csv."""
    save_pngs(directory / "frames", [render_depth_frame([(0.5, 3)])])
    arguments = "frames", "--out", "out.csv", "--intrinsics", INTRINSICS_ARGUMENT, *options
    return runner("edge", "detect", *arguments, cwd=directory)


@pytest.mark.parametrize("model", ["custom.onnx", "trees"])
def test_detect_runs_specified_model(tmp_path, model):
    save_model(tmp_path / "custom.onnx")
    assert "ran on cpu" in run_detect(tmp_path, "--model", model)
    row, *_ = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (float(row["x"]), float(row["y"])) == pytest.approx((0.5, 3), abs=0.3)
    assert (row["score"] == "1.0") == (model == "custom.onnx")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"inputs": "float[1, 13, h, w] grid"}, r"takes tensor\(float\) \[1, 13, 'h', 'w'\]"),
        ({"inputs": "float[1, 16, 128, 128] grid"}, "takes .*128, 128"),
        ({"inputs": "float[1, 16, h, w] grid, float[1] extra"}, "has 2 inputs"),
        ({"graph": "heat = Identity(grid)"}, r"gives float32 \[1, 16, 32, 44\]"),
        (
            {"graph": "heat = Relu(x)", "inputs": "float[n, 5] x", "outputs": "float[n, 5] heat"},
            "28",
        ),
        ({"graph": "heat = UnknownOperator(grid)"}, "does not load"),
    ],
)
def test_detector_rejects_incompatible_model_by_file_name(tmp_path, overrides, expected):
    with pytest.raises(InputError, match=f"custom.onnx.*{expected}"):
        PersonDetector(str(save_model(tmp_path / "custom.onnx", **overrides)))


def test_detector_drops_votes_with_nan_offsets(tmp_path):
    graph = HEIGHT_THRESHOLD_GRAPH.replace(
        "offset = Sub(score, score)", "zero = Sub(score, score) offset = Div(zero, zero)"
    )
    detector = PersonDetector(str(save_model(tmp_path / "custom.onnx", graph)))
    assert len(detector.detect_people(render_depth_frame([(0.5, 3)]), DEFAULT_RIG.floor_plane)) == 0


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--model", "absent.onnx"], "absent.onnx does not exist"),
        (["--model", "truncated.onnx"], "truncated.onnx does not load"),
        (["--provider", "tensorrt"], "has no tensorrt provider"),
        (["--provider", "gpu"], "'cuda'"),
    ],
)
def test_detect_rejects_invalid_model_or_provider(tmp_path, options, expected):
    model_bytes = save_model(tmp_path / "custom.onnx").read_bytes()
    (tmp_path / "truncated.onnx").write_bytes(model_bytes[:99])
    assert expected in run_detect(tmp_path, *options, runner=run_failing_command)
    assert not (tmp_path / "out.csv").exists()
