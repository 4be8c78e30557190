"""Delivery of events to webhooks: signed, in order, and retried with exponential backoff."""

import base64
import binascii
import hmac
import http.client
import logging
import re
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import msgspec

from floorflow_hub.core.settings import SiteSettings, WebhookSettings
from floorflow_hub.core.timestamps import SECONDS_PER_DAY, format_iso_timestamp
from floorflow_hub.storage.alerts import Alert, OutboxMessage

log = logging.getLogger("floorflow.webhooks")

REQUEST_TIMEOUT_SECONDS = 10
MIN_RETRY_DELAY_SECONDS = 2
MAX_RETRY_DELAY_SECONDS = 300
MAX_MESSAGE_AGE_SECONDS = SECONDS_PER_DAY  # Older messages are dropped while delivery fails.
MAX_QUEUE_LENGTH = 1000  # Per webhook.
MAX_BATCH_MESSAGE_COUNT = 50  # Per sender thread.

type _Content = Alert | Mapping[str, object]
type _BatchResult = tuple[list[OutboxMessage], str | None]  # Delivered messages, and any error.


class WebhookStatus(msgspec.Struct):
    """A webhook's number of undelivered messages, and the error of its last attempt."""

    waiting: int
    problem: str | None


@dataclass
class _WebhookQueue:
    """One webhook's undelivered messages and retry state."""

    messages: deque[OutboxMessage] = field(default_factory=deque)
    send_future: Future[_BatchResult] | None = None  # The batch in flight.
    retry_at: float = 0  # Monotonic.
    retry_delay_seconds: float = MIN_RETRY_DELAY_SECONDS
    error: str | None = None


class WebhookDispatcher:
    """A FIFO queue for each webhook, sent in batches on background threads."""

    def __init__(self, settings: SiteSettings, outbox: Iterable[OutboxMessage]) -> None:
        self._queues: dict[str, _WebhookQueue] = {}
        self.has_unsaved_changes = False  # Whether the queues differ from the stored outbox.
        for message in outbox:
            self._queues.setdefault(message.webhook_name, _WebhookQueue()).messages.append(message)
        self.apply_settings(settings)

    def apply_settings(self, settings: SiteSettings) -> None:
        """Create queues for new webhooks, and discard those of removed ones."""
        self._settings = settings
        old_queues = self._queues
        self._queues = {
            webhook.name: old_queues.get(webhook.name) or _WebhookQueue()
            for webhook in settings.webhook
        }
        self.has_unsaved_changes |= any(
            old_queues[name].messages for name in old_queues.keys() - self._queues
        )

    def iter_pending_messages(self) -> Iterator[OutboxMessage]:
        """Iterate over the undelivered messages of all webhooks."""
        return (message for queue in self._queues.values() for message in queue.messages)

    def get_statuses(self) -> dict[str, WebhookStatus]:
        """Return each webhook's status, by name."""
        return {
            name: WebhookStatus(len(queue.messages), queue.error)
            for name, queue in self._queues.items()
        }

    def enqueue_alert(self, alert: Alert, now: float) -> None:
        """Queue a message about `alert` for every webhook."""
        self.enqueue_event("alert.opened" if alert.end is None else "alert.closed", alert, now)

    def enqueue_event(self, event_type: str, content: _Content, now: float) -> None:
        """Queue a message for every webhook. A full queue drops its oldest, alerts last."""
        for name, queue in self._queues.items():
            queue.messages.append(build_message(name, event_type, self._settings, now, content))
            if len(queue.messages) > MAX_QUEUE_LENGTH:
                queue.messages.remove(min(queue.messages, key=_is_alert))
                log.error(
                    "webhook %s has %d undelivered messages; dropping the oldest",
                    name,
                    MAX_QUEUE_LENGTH,
                )
            self.has_unsaved_changes = True

    def dispatch_messages(self, now: float, monotonic_time: float) -> None:
        """Collect finished batches, drop expired messages and start due batches. Never blocks."""
        for webhook in self._settings.webhook:
            queue = self._queues[webhook.name]
            if queue.send_future and queue.send_future.done():
                self._apply_batch_result(webhook, queue, queue.send_future.result(), monotonic_time)
            while (
                queue.error
                and queue.messages
                and now - queue.messages[0].created_at > MAX_MESSAGE_AGE_SECONDS
            ):
                log.error(
                    "webhook %s has not accepted a message for a day; dropping the message",
                    webhook.name,
                )
                queue.messages.popleft()
                self.has_unsaved_changes = True
            if queue.messages and not queue.send_future and monotonic_time >= queue.retry_at:
                future: Future[_BatchResult] = Future()
                batch = list(queue.messages)[:MAX_BATCH_MESSAGE_COUNT]
                threading.Thread(
                    target=_send_batch, args=(webhook, batch, future), daemon=True
                ).start()
                queue.send_future = future  # Last, since starting a thread can fail.

    def _apply_batch_result(
        self,
        webhook: WebhookSettings,
        queue: _WebhookQueue,
        result: _BatchResult,
        monotonic_time: float,
    ) -> None:
        """Remove the delivered messages, and schedule a retry or reset the backoff."""
        delivered_messages, error = result
        while queue.messages and queue.messages[0] in delivered_messages:
            queue.messages.popleft()
            self.has_unsaved_changes = True
        if error and error != queue.error:
            log.warning("webhook %s failed, and will be retried: %s", webhook.name, error)
        queue.send_future = None
        queue.error = error
        queue.retry_at = monotonic_time + queue.retry_delay_seconds if error else 0
        queue.retry_delay_seconds = (
            min(2 * queue.retry_delay_seconds, MAX_RETRY_DELAY_SECONDS)
            if error
            else MIN_RETRY_DELAY_SECONDS
        )


def build_message(
    webhook_name: str,
    event_type: str,
    settings: SiteSettings,
    now: float,
    content: _Content | None = None,
) -> OutboxMessage:
    """Return a message with a random id, whose JSON body has the site's name and `content`."""
    data = {"site": settings.name, **(msgspec.to_builtins(content) if content else {})}
    body = {
        "type": event_type,
        "timestamp": format_iso_timestamp(now, settings.tzinfo),
        "data": data,
    }
    return OutboxMessage(webhook_name, uuid.uuid4().hex, now, msgspec.json.encode(body).decode())


def _is_alert(message: OutboxMessage) -> bool:
    """Return whether `message`, from `build_message`, is about an alert."""
    return message.body.startswith('{"type":"alert.')


def decode_signing_key(secret: str) -> bytes:
    """Return the HMAC key: the base64 part of a `whsec_` secret, or any other secret's UTF-8."""
    if match := re.fullmatch(r"whsec_([A-Za-z0-9+/]+)={0,2}", secret):
        with suppress(binascii.Error):
            return base64.b64decode(match[1] + "==")  # The padding is optional.
    return secret.encode()


def post_message(webhook: WebhookSettings, message: OutboxMessage) -> str | None:
    """POST `message` with a Standard Webhooks signature. Return the error, or None for a 2xx.

    Redirects and proxies are not used, so only the host in the settings is contacted.
    """
    url = urlsplit(webhook.url)
    timestamp = str(int(time.time()))
    signed_content = f"{message.id}.{timestamp}.{message.body}".encode()
    digest = hmac.digest(decode_signing_key(webhook.secret), signed_content, "sha256")
    headers = {
        "Content-Type": "application/json",
        "User-Agent": "floorflow",
        "webhook-id": message.id,
        "webhook-timestamp": timestamp,
        "webhook-signature": f"v1,{base64.b64encode(digest).decode()}",
    }
    connection_type = (
        http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
    )
    path = (url.path or "/") + (f"?{url.query}" if url.query else "")
    try:
        with closing(connection_type(url.netloc, timeout=REQUEST_TIMEOUT_SECONDS)) as connection:
            connection.request("POST", path, message.body.encode(), headers)
            status = connection.getresponse().status
    except OSError as error:
        return error.strerror or str(error)
    except http.client.HTTPException, ValueError:
        return "its answer is not HTTP"
    return None if 200 <= status < 300 else f"it answered {status}"


def _send_batch(
    webhook: WebhookSettings, messages: list[OutboxMessage], future: Future[_BatchResult]
) -> None:
    """Post `messages` in order up to the first failure, and set the result of `future`."""
    delivered_messages = []
    error = None
    try:
        for message in messages:
            if error := post_message(webhook, message):
                break
            delivered_messages.append(message)
    except Exception as exception:  # The queue waits for `future`, so it must always be resolved.
        log.exception("unexpected error while posting to webhook %s", webhook.name)
        error = f"unexpected {type(exception).__name__}; see the hub's log"
    future.set_result((delivered_messages, error))
