"""The routes outside /api: the dashboard, the report, Prometheus metrics and the liveness probe."""

from datetime import datetime

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST

from floorflow_hub.outputs.prometheus import render_metrics
from floorflow_hub.outputs.report.html_report import REPORT_FILE_NAME
from floorflow_hub.storage.access import LINK_PRINCIPAL

from .api.auditing import audit_token_read
from .api.live import get_visible_snapshot
from .api.routing import Context
from .auth.middleware import compute_csrf_token
from .context import RequestContext
from .rendering import render_dashboard_page

PAGE_TITLES = {
    "now": "Now",
    "history": "History",
    "trends": "Trends",
    "behaviour": "Behaviour",
    "alerts": "Alerts",
    "health": "Health",
    "setup": "Set-up",
    "feeds": "Feeds",
    "access": "Access",
}
ADMIN_PAGE_NAMES = "setup", "feeds"
REPORT_CSP = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"

router = APIRouter(include_in_schema=False)


def _format_link_expiry(context: RequestContext) -> str | None:
    """Return the local time at which the caller's session ends, if it came from a login link."""
    for session in context.list_sessions() if context.principal == LINK_PRINCIPAL else ():
        if session.current:
            return f"{datetime.fromtimestamp(session.expires, context.settings.tzinfo):%H:%M}"
    return None


def get_dashboard_page(request: Request, context: Context) -> Response:
    """Return the HTML shell of the dashboard page that the URL's path names."""
    page_name = request.url.path[1:] or "now"
    permitted_titles = {
        name: title
        for name, title in PAGE_TITLES.items()
        if context.principal.has_permission("admin") or name not in ADMIN_PAGE_NAMES
    }
    if page_name not in permitted_titles:
        raise HTTPException(403, "this needs the admin role")
    return HTMLResponse(
        render_dashboard_page(
            page_name=page_name,
            page_titles=permitted_titles,
            site_name=context.settings.name,
            principal=context.principal,
            csrf_token=compute_csrf_token(context.session_token or ""),
            is_simulated=context.is_simulated,
            link_expiry=_format_link_expiry(context),
        )
    )


for page_name in PAGE_TITLES:
    router.add_api_route("/" if page_name == "now" else f"/{page_name}", get_dashboard_page)


@router.get("/healthz")
async def check_liveness() -> Response:
    """Report that the web server is running. This route needs no authentication."""
    return PlainTextResponse("ok")


@router.get("/report")
def get_report(context: Context) -> Response:
    """Return the HTML report of the latest analysis."""
    report_path = context.controller.data_directory / REPORT_FILE_NAME
    if not report_path.exists():
        raise HTTPException(404, "the first analysis has not ended yet")
    audit_token_read(context, "get report", {})
    return HTMLResponse(report_path.read_bytes(), headers={"content-security-policy": REPORT_CSP})


@router.get("/metrics")
def get_prometheus_metrics(context: Context) -> Response:
    """Return the live metrics and the hub's status in Prometheus's text format."""
    return Response(
        render_metrics(*get_visible_snapshot(context), context.controller.get_status()),
        media_type=CONTENT_TYPE_LATEST,
    )
