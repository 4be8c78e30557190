"""What every API endpoint shares: parameter types, permissions, body limits and auditing.

An endpoint is an ordinary synchronous FastAPI handler, so it runs in a worker thread:

    @router.post("/tallies", operation_id="enter_tally")
    def add_tally(context: Context, body: JsonBody[TallyRequest]) -> None: ...

It must take `context`. It returns a msgspec type, None for status 204, or a `Response`. Its
docstring is its public description. `operation_id` is public too: with spaces for underscores,
it is the action in the audit log. `openapi_extra=build_policy(...)` overrides the default policy.
"""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Annotated, Any, TypeVar, get_type_hints

import msgspec
from fastapi import APIRouter, Body, Depends, HTTPException, Query, Request, Response
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer

from floorflow_common.errors import InputError
from floorflow_hub.core.audit_details import format_action
from floorflow_hub.storage.access import Permission
from floorflow_hub.storage.series import Series
from floorflow_hub.web.context import RequestContext
from floorflow_hub.web.errors import ErrorResponse, read_body

from .auditing import audit_change, audit_read
from .msgspec_adapter import MSGSPEC_ADAPTER

DEFAULT_MAX_BODY_BYTES = 256 << 10
PERMISSION_DESCRIPTIONS = {"admin": "the admin role", "points": "the permission to see live points"}
BINARY_CONTENT = {"schema": {"type": "string", "format": "binary"}}
MAX_ROW_ID = 1 << 62


class RequestStruct(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base class of request bodies, in which an unknown field is an error."""


class _ContextDependency(HTTPBearer):
    """Supplies the context that `AuthMiddleware` created, and documents the bearer scheme."""

    async def __call__(self, request: Request) -> RequestContext:  # type: ignore[override]
        return request.state.context


T = TypeVar("T")
JsonBody = Annotated[T, MSGSPEC_ADAPTER, Body()]
Context = Annotated[RequestContext, Depends(_ContextDependency(scheme_name="token"))]
BeforeIdParameter = Annotated[
    int, Query(alias="before", ge=0, le=MAX_ROW_ID, description="Return only rows with a lower id.")
]
LimitParameter = Annotated[
    int, Query(alias="most", ge=1, le=1000, description="The maximum number of rows.")
]
AreaParameter = Annotated[
    str | None, Query(alias="area", description="Required if the site has several areas.")
]


@contextmanager
def open_series(context: RequestContext, area_name: str | None) -> Iterator[Series]:
    """Open the active series of an `AreaParameter`, which may be None if there is one area."""
    area_names = context.settings.area_names
    if area_name not in area_names and (area_name is not None or len(area_names) > 1):
        raise InputError(f"give `area` as one of {', '.join(area_names[:20])}")
    with context.open_database() as database:
        yield Series.from_area_name(database, context.settings, area_name)


def create_api_router(tag: str) -> APIRouter:
    """Create a router under /api/v1 whose routes are `ApiRoute`s."""
    return APIRouter(
        prefix="/api/v1",
        tags=[tag],
        route_class=ApiRoute,
        responses={
            "4XX": {"description": "Rejected", "model": Annotated[ErrorResponse, MSGSPEC_ADAPTER]}
        },
    )


def build_policy(
    permission: Permission | None = None,
    *,
    is_audited: bool = False,
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES,
) -> dict[str, Any]:
    """Build the `openapi_extra` of a route, which `ApiRoute` enforces.

    `permission` defaults to viewer for GET, and to admin for any other method. `is_audited`
    applies to GET, and records every caller's reads. Other methods are always audited, as are
    an API token's reads of history.
    """
    return {
        "x-permission": permission,
        "x-audited": is_audited,
        "x-max-body-bytes": max_body_bytes,
    }


class _RawBodyRequest(Request):
    """A request whose body FastAPI passes on unparsed, whatever its content type."""

    content = b""

    async def body(self) -> bytes:
        return self.content

    json = body


class ApiRoute(APIRoute):
    """A route that enforces the policy in its `openapi_extra`, and encodes with msgspec."""

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        policy = self._policy = build_policy() | (options["openapi_extra"] or {})
        is_read = set(options["methods"]) == {"GET"}
        if not is_read:
            policy |= {"x-permission": policy["x-permission"] or "admin", "x-audited": True}
        policy["x-permission"] = policy["x-permission"] or "viewer"
        action = format_action(options["operation_id"])
        if requirement := PERMISSION_DESCRIPTIONS.get(policy["x-permission"]):
            options["description"] = (
                f"{(endpoint.__doc__ or '').strip()}\n\nRequires {requirement}."
            )
        return_type = get_type_hints(endpoint, include_extras=True)["return"]
        if return_type is type(None):
            options["status_code"] = 204
        elif return_type is not Response:
            options["response_model"] = Annotated[return_type, MSGSPEC_ADAPTER]

        @wraps(endpoint)
        def call_endpoint(context: RequestContext, **arguments: Any) -> Response:
            fields = self._collect_fields(arguments)
            if is_read:
                result = endpoint(context=context, **arguments)
                audit_read(context, action, fields, is_export=policy["x-audited"])
            else:
                with audit_change(context, action, fields, path):
                    result = endpoint(context=context, **arguments)
            if result is None or isinstance(result, Response):
                return result or Response(status_code=204)
            return Response(msgspec.json.encode(result), media_type="application/json")

        options |= {"openapi_extra": policy, "summary": action.capitalize()}
        super().__init__(path, call_endpoint, **options)

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        """Wrap FastAPI's handler so that the permission is checked before the body is read."""
        handle_request = super().get_route_handler()
        permission = self._policy["x-permission"]

        async def enforce_policy(request: Request) -> Response:
            if not request.state.context.principal.has_permission(permission):
                raise HTTPException(403, f"this needs {PERMISSION_DESCRIPTIONS[permission]}")
            raw_request = _RawBodyRequest(request.scope)
            if self.body_field:
                raw_request.content = await read_body(request, self._policy["x-max-body-bytes"])
            return await handle_request(raw_request)

        return enforce_policy

    def _collect_fields(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return an endpoint's arguments by their public names, with the body's fields first."""
        aliases = {field.name: field.alias for field in self.dependant.query_params}
        fields: dict[str, Any] = {}
        for name, value in arguments.items():
            if isinstance(value, bytes):
                fields["bytes"] = len(value)
            elif isinstance(value, msgspec.Struct):
                fields = msgspec.to_builtins(value) | fields
            elif hasattr(value, "_asdict"):  # A dependency's parameters, as a named tuple.
                fields |= value._asdict()
            elif name == "time_range":
                fields["start"], fields["end"] = value
            else:
                fields[aliases.get(name, name)] = value
        return fields
