"""The details of audit entries: changes, secrets and the length limit."""

import json
from zoneinfo import ZoneInfo

import pytest

from floorflow_common.settings_file import parse_settings
from floorflow_hub.core.audit_details import (
    MAX_AUDIT_DETAIL_LENGTH,
    encode_detail,
    find_changes,
    summarize_detail,
)
from floorflow_hub.core.settings import SiteSettings

WEBHOOK = {"name": "ops", "url": "https://a.example/hidden", "secret": "hidden" * 3}
BROKER = {"host": "a.example", "username": "hub", "password": "hidden"}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ({}, {"keep": {"maps_days": 30}}, "keep maps_days changed from 400 to 30"),
        (
            {"webhook": [WEBHOOK]},
            {"webhook": [WEBHOOK | {"url": "https://b.example:8443/?hidden"}]},
            "webhook ops url changed; webhook ops host changed from a.example to b.example:8443",
        ),
        (
            {"webhook": [WEBHOOK]},
            {"webhook": [WEBHOOK | {"secret": "hidden" * 4}]},
            "webhook ops secret changed",
        ),
        ({"webhook": [WEBHOOK]}, {}, "webhook ops removed (name: ops, host: a.example)"),
        ({"mqtt": BROKER}, {"mqtt": BROKER | {"password": "hidden2"}}, "mqtt password changed"),
    ],
)
def test_summary_gives_old_and_new_values_but_no_secret(old, new, expected):
    settings = (parse_settings(values, SiteSettings, "setting") for values in (old, new))
    detail = encode_detail({}, find_changes(*settings))
    assert summarize_detail(detail, ZoneInfo("UTC")) == expected
    assert "hidden" not in detail


def test_detail_remains_json_with_every_key_when_too_long():
    outline = [[index / 7, index] for index in range(1000)]
    changes = {("zone", "a", "outline"): {"from": outline, "to": outline[::-1]}}
    detail = encode_detail({"outline": outline, "name": "a"}, changes)
    assert len(detail) <= MAX_AUDIT_DETAIL_LENGTH
    assert json.loads(detail)["name"] == "a"
    assert json.loads(detail)["changed"]["zone a outline"]["to"].startswith("[[142.7142857, 999]")


@pytest.mark.parametrize("detail", ["", "Restored a.db.", "42", '{"name":"cut off'])
def test_summary_is_detail_itself_unless_json_object(detail):
    assert summarize_detail(detail, ZoneInfo("UTC")) == detail
