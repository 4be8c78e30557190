"""Exponential backoff of failed logins."""

import pytest

from floorflow_hub.core.timestamps import SECONDS_PER_DAY
from floorflow_hub.web.login_throttle import MAX_UNTHROTTLED_FAILURES_PER_USER, LoginThrottle


@pytest.mark.parametrize(("address", "user_name"), [("one", "name {}"), ("address {}", "ana")])
def test_login_throttle_allows_about_100_attempts_a_day_per_address_or_user(address, user_name):
    throttle = LoginThrottle()
    attempt_count = sum(
        not throttle.throttle_attempt(address.format(now), user_name.format(now), now)
        for now in range(SECONDS_PER_DAY)
    )
    assert MAX_UNTHROTTLED_FAILURES_PER_USER < attempt_count < 130
    assert not throttle.throttle_attempt("another", "rui", SECONDS_PER_DAY)


def test_login_throttle_allows_infrequent_failures():
    throttle = LoginThrottle()
    for now in range(0, 100 * SECONDS_PER_DAY, 8 * 3600):
        delays = [throttle.throttle_attempt("desk", "ana", now + offset) for offset in (0, 2)]
        assert delays == [0, 0]
        throttle.record_successful_login("desk", "ana")
