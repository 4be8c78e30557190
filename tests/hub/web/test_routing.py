"""The default policy of API routes, and their OpenAPI components."""

import msgspec
import pytest
from fastapi import FastAPI

from floorflow_hub.web.api.routing import Context, JsonBody, build_policy, create_api_router


def build_document(router):
    """Return the OpenAPI document of an application that has only `router`."""
    app = FastAPI(separate_input_output_schemas=False)
    app.include_router(router)
    return app.openapi()


@pytest.mark.parametrize(
    ("method", "policy", "expected"),
    [
        ("GET", None, ("viewer", False)),
        ("GET", build_policy("points", is_audited=True), ("points", True)),
        *((method, None, ("admin", True)) for method in ("POST", "PUT", "PATCH", "DELETE")),
        ("PUT", build_policy(max_body_bytes=1), ("admin", True)),
        ("PUT", build_policy("viewer"), ("viewer", True)),
    ],
)
def test_route_needs_admin_and_is_audited_by_default_unless_get(method, policy, expected):
    router = create_api_router("test")

    @router.api_route("/item", methods=[method], operation_id="use_item", openapi_extra=policy)
    def use_item(context: Context) -> None:
        pass

    operation = build_document(router)["paths"]["/api/v1/item"][method.lower()]
    assert (operation["x-permission"], operation["x-audited"]) == expected


def test_openapi_document_keeps_structs_apart_when_names_collide():
    request_type = msgspec.defstruct("Item", [("requested", int)])
    response_type = msgspec.defstruct("Item", [("stored", int)])
    router = create_api_router("test")

    @router.post("/item", operation_id="add_item")
    def add_item(context: Context, body: JsonBody[request_type]) -> response_type:
        pass

    document = build_document(router)
    operation = document["paths"]["/api/v1/item"]["post"]
    for message, field_name in (
        (operation["requestBody"], "requested"),
        (operation["responses"]["200"], "stored"),
    ):
        component_name = message["content"]["application/json"]["schema"]["$ref"].split("/")[-1]
        assert document["components"]["schemas"][component_name]["required"] == [field_name]
