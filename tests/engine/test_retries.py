"""The retry loop and its backoff policy."""

import pytest

from carrot.engine.retries import NotReadyError, RetryPolicy, retry
from carrot.errors import CarrotError, RetriesExhaustedError, TransientError


@pytest.mark.parametrize(
    ("error", "retries_all_errors", "expected_class", "expected_delays"),
    [
        (TransientError("failed"), False, RetriesExhaustedError, [0.001, 0.002, 0.003]),
        (ConnectionError("failed"), False, ConnectionError, [0.001, 0.002, 0.003]),
        (RetriesExhaustedError("failed"), False, RetriesExhaustedError, []),
        (CarrotError("failed"), False, CarrotError, []),
        (CarrotError("failed"), True, CarrotError, [0.001, 0.002, 0.003]),
    ],
)
def test_retry_persistent_error_follows_policy(error, retries_all_errors, expected_class, expected_delays):
    def raise_error():
        raise error

    delays = []
    with pytest.raises(expected_class, match="failed") as raised:
        retry(RetryPolicy(3, 0.001, 0.003, retries_all_errors), raise_error, lambda _, delay: delays.append(delay))
    assert (raised.type, delays) == (expected_class, expected_delays)


def test_retry_not_ready_error_does_not_count_as_attempt():
    errors = [NotReadyError(), NotReadyError()]

    def poll_result():
        if errors:
            raise errors.pop()
        return "ready"

    assert retry(RetryPolicy(), poll_result) == "ready"
