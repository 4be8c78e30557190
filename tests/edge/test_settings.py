"""Loading and saving node.toml, and the names in it."""

import msgspec
import pytest

from floorflow_common import settings_file
from floorflow_common.errors import InputError
from floorflow_edge.service.diagnostics import run_diagnostics
from floorflow_edge.settings import CameraSettings, NodeSettings, load_node_settings

VALID_TEXT = f'hub = "tcp://127.0.0.1:65535"\nhub_key = "{"a" * 64}"\n[[camera]]\nname = "left"\n'


@pytest.mark.parametrize(
    ("original", "replacement", "expected"),
    [
        ("65535", "65536", "an address like"),
        ('"left"', '""', "not empty"),
        ('"left"', "left", "line 4, column 8.*text in quotes"),
        ('"left"', "1", "put it in quotes"),
        ('"left"', '"left"\nfps = "30"', "fps.*without quotes"),
        ('"left"', "\u201cleft\u201d", "left double quotation mark"),
        ("name = ", "name =\u00a0", "no-break space"),
        ("[[camera]]", "[camera]", "double brackets"),
        ('"left"', '"left"\n[[camera.mount]]', "single brackets"),
    ],
)
def test_load_describes_typing_error(tmp_path, original, replacement, expected):
    path = tmp_path / "node.toml"
    path.write_text(VALID_TEXT.replace(original, replacement), "utf-8")
    with pytest.raises(InputError, match=expected):
        load_node_settings(path)


@pytest.mark.parametrize("names", [("1", "2"), ("2", "left"), ("1", "3")])
def test_save_keeps_order_and_settings_of_renamed_cameras(tmp_path, names):
    path = tmp_path / "node.toml"
    path.write_text(VALID_TEXT + '[[camera]]\nname = "2"\nfps = 30\n')
    cameras = CameraSettings(names[0]), CameraSettings(names[1], fps=30)
    settings_file.save_settings(
        path, msgspec.structs.replace(load_node_settings(path), camera=cameras)
    )
    assert load_node_settings(path).camera == cameras


def test_recording_is_not_live_when_name_starts_with_realsense():
    sources = "realsense", "realsense:123", "realsense-walk.db3"
    assert [CameraSettings("c", source).is_live for source in sources] == [True, True, False]


def test_doctor_ignores_camera_name_when_classifying_failure(tmp_path, silent_hub):
    camera = CameraSettings("ground floor", "frames")
    settings = NodeSettings(silent_hub, "a" * 64, (camera,), model="absent.onnx")
    *_, result = run_diagnostics(settings, tmp_path)
    assert (result.check_name, result.status) == ("provider", "FAIL")
