"""Unmodified published datasets, checked against independently computed counts."""

import polars as pl
import pytest

from floorflow_common.errors import InputError
from floorflow_hub.cli.analyze import AnalysisJob, analyze_files
from floorflow_hub.core.settings import CountingLine, SiteSettings
from floorflow_hub.inputs.files.loader import load_position_file
from floorflow_hub.inputs.files.options import ParseOptions

HERMES_OPTIONS = {"columns": "id,frame,x,y,z", "fps": 16, "unit": "cm"}
INWARD_Y_LINE = (-20, 0), (20, 0)  # `in` is toward +y.
INWARD_X_LINE = (0, 20), (0, -20)  # `in` is toward +x.
# The required options, in the order of their errors; row count; person count; a line; its counts.
PUBLISHED_FILES = {
    "juelich_corner.txt": ({}, 18_704, 137, INWARD_Y_LINE, (137, 0)),
    "juelich_entrance.txt": ({}, 63_110, 75, INWARD_Y_LINE, (0, 75)),
    "juelich_two_way_cm.txt": ({}, 120_790, 480, INWARD_X_LINE, (231, 249)),
    "juelich_single_file.h5": ({}, 30_701, 46, None, None),
    "hermes_free_flow.txt": (HERMES_OPTIONS, 9_712, 61, INWARD_Y_LINE, (0, 61)),
    "hermes_narrow_exit.txt": (HERMES_OPTIONS, 75_336, 148, INWARD_Y_LINE, (0, 148)),
    "ucy_zara01.txt": ({"columns": "frame,id,x,y", "fps": 25}, 5_153, 148, None, None),
    "eth_hotel_obsmat.txt": ({"columns": "frame,id,x,z,y", "fps": 25}, 6_544, 390, None, None),
    "trajnet_lcas.ndjson": ({}, 9_610, 304, None, None),
    "jupedsim.sqlite": ({}, 8_083, 30, None, None),
    "single_file_no_fps.csv": ({"fps": 25}, 1_101, 71, None, None),
    "xovis_export.csv": ({"unit": "cm"}, 1_312, 8, None, None),
    "uwb_tags.csv": ({"unit": "mm"}, 827, 1, None, None),
}


@pytest.mark.parametrize("name", PUBLISHED_FILES)
def test_analyze_counts_rows_people_and_crossings_of_published_file(real_data, tmp_path, name):
    options, row_count, person_count, line, crossings = PUBLISHED_FILES[name]
    settings = SiteSettings(line=(CountingLine("a", line),) if line else ())
    result = analyze_files(
        AnalysisJob([real_data / "formats" / name], ParseOptions(**options)), tmp_path, settings
    )
    assert len(result.input_summary) == 1
    assert f"rows: {row_count:,}, people: {person_count}," in result.input_summary[0]
    assert "data:image/png" in (tmp_path / "report.html").read_text()
    assert pl.read_csv(tmp_path / "periods.csv")["people"].max() > 0.5
    if line:
        assert pl.read_csv(tmp_path / "counts.csv")["in", "out"].sum().row(0) == crossings


@pytest.mark.parametrize("name", [name for name in PUBLISHED_FILES if PUBLISHED_FILES[name][0]])
def test_loader_names_each_missing_option_for_published_file(real_data, name):
    supplied_options = {}
    for option, value in PUBLISHED_FILES[name][0].items():
        with pytest.raises(InputError, match=f"--{option}"):
            load_position_file(real_data / "formats" / name, ParseOptions(**supplied_options))
        supplied_options[option] = value
