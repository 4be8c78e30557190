"""The application factory, which assembles the middleware, routers and error handlers."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.staticfiles import StaticFiles
from fastapi.telemetry import TelemetryConfig

from floorflow_hub.service.controller import HubController
from floorflow_hub.storage.access import AccessStore

from . import pages
from .api import (
    access,
    audit,
    behaviour,
    cameras,
    feeds,
    imports,
    live,
    metrics,
    patterns,
    site,
    tallies,
)
from .auth.credentials import load_web_key
from .auth.login import create_login_router
from .auth.middleware import AuthMiddleware
from .context import AppContext
from .errors import REQUEST_ERROR_TYPES, handle_request_error
from .login_throttle import LoginThrottle

ROUTER_MODULES = (
    pages,
    live,
    metrics,
    patterns,
    behaviour,
    site,
    cameras,
    tallies,
    imports,
    feeds,
    access,
    audit,
)


def create_app(
    controller: HubController, access_store: AccessStore, *, is_simulated: bool
) -> FastAPI:
    """Create the hub's ASGI application. `is_simulated` adds a notice to the dashboard."""
    context = AppContext(
        controller,
        access_store,
        load_web_key(controller.data_directory),
        is_simulated,
        controller.clock,
        LoginThrottle(),
    )
    app = FastAPI(
        title="floorflow",
        version=version("floorflow"),
        description="Units are metres and seconds. A time is UTC seconds, or ISO 8601 if a string.",
        openapi_url="/api/v1/openapi.json",
        docs_url=None,
        redoc_url=None,
        separate_input_output_schemas=False,
        exception_handlers=dict.fromkeys(REQUEST_ERROR_TYPES, handle_request_error),
        # An environment variable could otherwise make it export telemetry, login links included.
        telemetry=TelemetryConfig(auto_configure=False, tracing=False, metrics=False, logs=False),
    )
    app.add_middleware(AuthMiddleware, context)
    app.include_router(create_login_router(context))
    for module in ROUTER_MODULES:
        app.include_router(module.router)
    app.mount("/static", StaticFiles(packages=[(__package__, "static")]))
    return app
