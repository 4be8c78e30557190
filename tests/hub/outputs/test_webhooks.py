"""Tests of the webhook queue, with a stub in place of the HTTP request."""

from itertools import count
from unittest.mock import Mock

from floorflow_hub.core.settings import SiteSettings, WebhookSettings
from floorflow_hub.outputs import webhooks
from floorflow_hub.storage.alerts import Alert
from support.commands import wait_until


def test_dispatcher_retries_only_undelivered_messages_after_unexpected_exception(
    monkeypatch, caplog
):
    post_message = Mock(side_effect=[None, KeyError("bug"), None])
    monkeypatch.setattr(webhooks, "post_message", post_message)
    webhook = WebhookSettings("hook", "https://example.invalid/hook", "s" * 16)
    dispatcher = webhooks.WebhookDispatcher(SiteSettings(webhook=(webhook,)), [])
    for alert_id in (1, 2):
        dispatcher.enqueue_alert(Alert(alert_id, "wait", "Long wait", "desk", "", 0), 0)
    first, second = dispatcher.iter_pending_messages()

    def poll_status(monotonic_time):
        """Run the dispatcher once, and return the webhook's status."""
        dispatcher.dispatch_messages(0, monotonic_time)
        return dispatcher.get_statuses()["hook"]

    assert "unexpected KeyError" in wait_until(lambda: poll_status(0).problem, "the failure")
    assert "unexpected error while posting to webhook hook" in caplog.text
    monotonic_times = count(1)
    wait_until(lambda: poll_status(next(monotonic_times)).waiting == 0, "the retry")
    assert [call.args[1] for call in post_message.call_args_list] == [first, second, second]


def test_full_queue_drops_revisions_before_alerts(monkeypatch):
    monkeypatch.setattr(webhooks, "MAX_QUEUE_LENGTH", 2)
    webhook = WebhookSettings("hook", "https://example.invalid/hook", "s" * 16)
    dispatcher = webhooks.WebhookDispatcher(SiteSettings(webhook=(webhook,)), [])
    alert = Alert(1, "wait", "Long wait", "desk", "", 0)
    kept_times = []
    for time, is_alert in enumerate([True, False, False, True, False, True]):
        if is_alert:
            dispatcher.enqueue_alert(alert, time)
        else:
            dispatcher.enqueue_event("figures.revised", {"rows": []}, time)
        kept_times.append([message.created_at for message in dispatcher.iter_pending_messages()])
    assert kept_times == [[0], [0, 1], [0, 2], [0, 3], [0, 3], [3, 5]]
