"""The OpenAPI comparison rejects breaking changes and accepts equivalent documents."""

import json

import pytest

from released.harness import SNAPSHOT_DIRECTORY
from released.openapi_contract import find_violations

DELETE = object()
ALERTS = "paths", "/api/v1/alerts", "get"
SCHEMAS = "components", "schemas"
ALERT_FIELDS = *SCHEMAS, "Alert", "properties"
QUEUE_FIELDS = *SCHEMAS, "Queue", "properties"
KINDS = ["wait", "occupancy", "density", "rare", "crowd", "camera"]


def find_violations_after_edit(path, value):
    text = (SNAPSHOT_DIRECTORY / "openapi.json").read_text()
    node = edited = json.loads(text)
    for key in path[:-1]:
        node = node[key]
    if value is DELETE:
        del node[path[-1]]
    else:
        node[path[-1]] = value
    return find_violations(json.loads(text), edited)


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        (ALERTS, DELETE, "GET /api/v1/alerts is missing"),
        ((*ALERTS, "operationId"), "get_alerts", "operationId list_alerts"),
        ((*ALERTS, "parameters", 1, "name"), "limit", "parameter most is missing"),
        ((*ALERTS, "parameters", 1, "required"), True, "whether it is required"),
        ((*ALERTS, "parameters", 1, "schema", "default"), 50, "default 100 is now 50"),
        ((*ALERTS, "parameters", 1, "schema", "maximum"), 10, "maximum 1000 is now 10"),
        ((*ALERTS, "responses", "4XX"), DELETE, "status 4XX is missing"),
        ((*ALERTS, "responses", "200", "content"), {"text/csv": {}}, "application/json is missing"),
        ((*ALERTS, "security"), [], "security is now"),
        ((*ALERT_FIELDS, "place"), DELETE, "Alert.place is missing"),
        ((*ALERT_FIELDS, "id"), {"type": "string"}, "type 'integer' is now 'string'"),
        ((*ALERT_FIELDS, "id"), {"type": ["integer", "null"]}, "type {'null'} is not in"),
        ((*ALERT_FIELDS, "id"), {}, "type 'integer' is now None"),
        ((*ALERT_FIELDS, "end"), {"type": "number"}, "type 'null' is now 'number'"),
        ((*ALERT_FIELDS, "kind"), {"enum": KINDS[1:]}, "const 'wait'"),
        ((*ALERT_FIELDS, "name", "maxLength"), 5, "maxLength None is now 5"),
        ((*SCHEMAS, "Rename", "properties", "type"), {"const": "renameedit"}, "const 'rename'"),
        ((*SCHEMAS, "Queue", "additionalProperties"), DELETE, "False is now True"),
        ((*SCHEMAS, "Queue", "required"), ["name", "outline", "exit", "lanes"], "new and required"),
        ((*QUEUE_FIELDS, "exit", "prefixItems", 0, "prefixItems", 1, "minimum"), 0, "exit[0][1]"),
    ],
)
def test_breaking_change_is_reported(path, value, expected):
    assert expected in "\n".join(find_violations_after_edit(path, value))


def test_renamed_component_is_reported():
    text = (SNAPSHOT_DIRECTORY / "openapi.json").read_text()
    renamed = text.replace('"Judged"', '"Label"').replace('/Judged"', '/Label"')
    assert find_violations(json.loads(text), json.loads(renamed)) == ["component Judged is missing"]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ((*ALERTS, "summary"), "Other prose"),
        ((*ALERTS, "responses", "503"), {"description": "Added"}),
        ((*ALERT_FIELDS, "added"), {"type": "string"}),
        ((*ALERT_FIELDS, "end"), {"type": ["null", "number"]}),
        ((*ALERT_FIELDS, "end"), {"oneOf": [{"type": "null"}, {"type": "number"}]}),
        ((*ALERT_FIELDS, "kind"), {"type": "string", "enum": ["added", *KINDS[::-1]]}),
        ((*QUEUE_FIELDS, "exit", "items"), DELETE),
        ((*SCHEMAS, "Rename", "properties", "type"), {"type": "string", "const": "rename"}),
        ((*SCHEMAS, "Rows", "properties", "rows", "items"), {"$ref": "#/components/schemas/Alert"}),
        (
            (*ALERTS, "responses", "4XX", "content", "application/json", "schema"),
            {"type": "object", "properties": {"error": {"type": "string"}}, "required": ["error"]},
        ),
    ],
)
def test_compatible_change_is_accepted(path, value):
    assert find_violations_after_edit(path, value) == []
