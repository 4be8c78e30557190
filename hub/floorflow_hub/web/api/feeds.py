"""Endpoints for alert rules, webhooks and the MQTT broker."""

from typing import Any

import msgspec

from floorflow_common.errors import InputError
from floorflow_hub.core.settings import AlertRule, MqttSettings, WebhookSettings
from floorflow_hub.outputs.webhooks import build_message, post_message

from .routing import Context, JsonBody, build_policy, create_api_router
from .settings_routes import add_entry_routes

router = create_api_router("feeds")


class FeedsResponse(msgspec.Struct):
    """The MQTT settings without the password, and each webhook's URL by name."""

    mqtt: MqttSettings | None
    webhooks: dict[str, str]


class WebhookTestResponse(msgspec.Struct):
    """The result of a test message. `problem` is null if it was delivered."""

    problem: str | None


@router.get("/setup/feeds", operation_id="get_feeds", openapi_extra=build_policy("admin"))
def get_feeds(context: Context) -> FeedsResponse:
    """Get the MQTT broker and the webhooks. Passwords and signing secrets are never returned."""
    mqtt = context.settings.mqtt
    return FeedsResponse(
        mqtt=msgspec.structs.replace(mqtt, password=None) if mqtt else None,
        webhooks={webhook.name: webhook.url for webhook in context.settings.webhook},
    )


@router.put("/setup/mqtt", operation_id="set_broker")
def set_broker(context: Context, body: JsonBody[MqttSettings]) -> None:
    """Set the MQTT broker.

    If `password` is omitted, the stored one is kept, provided that `host`, `port`, `tls` and
    `username` are unchanged.
    """

    def replace_broker(document: dict[str, Any]) -> None:
        stored = document.get("mqtt", {})
        requested = msgspec.to_builtins(body)
        is_same_account = all(
            stored.get(key) == requested.get(key) for key in ("host", "port", "tls", "username")
        )
        document["mqtt"] = {
            "password": stored.get("password") if is_same_account else None
        } | requested

    context.controller.update_settings(replace_broker)


@router.delete("/setup/mqtt", operation_id="remove_broker")
def delete_broker(context: Context) -> None:
    """Delete the MQTT settings, which stops publishing."""
    context.controller.update_settings(lambda document: document.pop("mqtt", None))


@router.post("/setup/webhook/test", operation_id="test_webhook")
def send_test_message(context: Context, name: str) -> WebhookTestResponse:
    """Post one message of type `test` to a webhook, and wait for its response."""
    for webhook in context.settings.webhook:
        if webhook.name == name:
            message = build_message(name, "test", context.settings, context.clock.get_utc_time())
            return WebhookTestResponse(post_message(webhook, message))
    raise InputError(f"there is no webhook {name[:80]!r}")


add_entry_routes(router, "alert", AlertRule)
add_entry_routes(router, "webhook", WebhookSettings)
