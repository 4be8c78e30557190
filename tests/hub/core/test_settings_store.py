"""Programmatic updates of a site.toml that is also edited manually."""

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from floorflow_common.errors import InputError
from floorflow_hub.core.settings import load_site_settings
from floorflow_hub.core.settings_store import SettingsStore

REGION_TABLES = "zone", "mask", "area"
OUTLINE = [[0, 0], [2, 0], [2, 2]]
SITE_TOML = f"""# Ask facilities before changing this.
name = "Hall"  # As on the sign.
mask = [{{name = "desk", outline = {OUTLINE}}}]
keep.backups = 3

[[zone]]
name = "a"
outline = {OUTLINE}  # Taped on the floor.

[[node]]
name = "n"
key = "{"a" * 64}"
camera = [{{name = "c"}}]

[[zone]]
name = "b"
outline = {OUTLINE}
"""
# (table, region name, height in meters, or None to delete the region)
EDITS = st.tuples(
    st.sampled_from(REGION_TABLES),
    st.sampled_from(["a", "b", "desk", 'q"\\ #', "é/]"]),
    st.none() | st.integers(1, 9),
)


@pytest.fixture
def settings_path(tmp_path):
    path = tmp_path / "site.toml"
    path.write_text(SITE_TOML)
    return path


def get_region_heights(settings):
    """Return the y of each region's third vertex, by table and region name."""
    return {
        table: {region.name: region.outline[2][1] for region in getattr(settings, table)}
        for table in REGION_TABLES
    }


@given(st.lists(EDITS, max_size=6), st.sampled_from(["\n", "\r\n"]), st.booleans())
def test_update_saves_edits_and_preserves_other_text(tmp_path_factory, edits, newline, has_bom):
    path = tmp_path_factory.mktemp("site") / "site.toml"
    path.write_text("\ufeff" * has_bom + SITE_TOML, "utf-8", newline=newline)
    store = SettingsStore(path)
    expected = {"zone": {"a": 2, "b": 2}, "mask": {"desk": 2}, "area": {}}
    for table, edited_name, new_height in edits:
        if new_height is None:
            expected[table].pop(edited_name, None)
        else:
            expected[table][edited_name] = new_height
        entries = [
            {"name": name, "outline": [*OUTLINE[:2], [2, height]]}
            for name, height in expected[table].items()
        ]
        store.update_settings(lambda values, change={table: entries}: values.update(change))
    store.update_settings(lambda values: values["node"][0]["camera"][0].update(x=1, y=2))
    store.update_settings(lambda values: values.update(timezone="Asia/Tokyo"))
    settings = load_site_settings(path)
    assert settings == store.settings
    assert get_region_heights(settings) == expected
    assert settings.keep.backups == 3
    assert settings.cameras["n/c"].y == 2
    assert settings.timezone == "Asia/Tokyo"
    text = path.read_text("utf-8")
    assert text.startswith('# Ask facilities before changing this.\nname = "Hall"  # As on')
    assert "Taped" in text or any(edit[:2] == ("zone", "a") for edit in edits)


def test_update_keeps_manual_edit_and_leaves_file_unchanged_on_error(settings_path):
    store = SettingsStore(settings_path)
    settings_path.write_text(SITE_TOML.replace("Hall", "Foyer"))
    store.update_settings(lambda values: values.update(period=60))
    assert (store.settings.name, store.settings.period) == ("Foyer", 60)
    saved_text = settings_path.read_text()
    with pytest.raises(InputError, match="timezone"):
        store.update_settings(lambda values: values.update(timezone="Mars"))
    assert settings_path.read_text() == saved_text
    settings_path.write_text(saved_text + "[[li")
    with pytest.raises(InputError, match="not valid TOML"):
        store.update_settings(lambda values: values.update(period=30))
    assert settings_path.read_text() == saved_text + "[[li"


def test_update_restricts_file_mode_when_secret_is_added(settings_path):
    settings_path.chmod(0o644)
    store = SettingsStore(settings_path)
    store.update_settings(lambda values: values.update(period=60))
    assert settings_path.stat().st_mode & 0o777 == 0o644
    store.update_settings(
        lambda values: values.update(mqtt={"host": "h", "username": "u", "password": "pw"})
    )
    assert settings_path.stat().st_mode & 0o777 == 0o600
    assert b'"pw"' not in msgspec.json.encode(store.settings.strip_feeds_and_alerts())
