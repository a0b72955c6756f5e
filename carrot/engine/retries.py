"""Retries an operation with exponential backoff.

Retries nest: an HTTP request is retried inside a download, inside an asset's run. A level that gives up raises
`RetriesExhaustedError`, which outer levels do not retry by default, so that their counts do not multiply.
"""

from collections.abc import Callable
from itertools import count
from typing import NamedTuple

from carrot.engine.cancellation import raise_if_cancelled, sleep_unless_cancelled
from carrot.errors import RetriesExhaustedError, TransientError

# The defaults for an asset's run.
DEFAULT_RETRY_COUNT = 2
INITIAL_RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS = 0.5, 60
# A custom task may use a library, such as requests or redis, whose errors do not subclass Python's. The engine cannot
# import those libraries for `isinstance`, so it recognizes their errors by class name.
LIBRARY_ERROR_NAMES = {"ConnectionError", "TimeoutError", "Timeout"}


class RetryPolicy(NamedTuple):
    """How many times to retry, and after what delays. The default is not to retry."""

    max_retries: int = 0
    initial_delay_seconds: float = 0
    max_delay_seconds: float = 0
    # If False, only a transient error that has not exhausted its own retries is retried.
    retries_all_errors: bool = False


class NotReadyError(Exception):
    """Asks `retry` to poll again, without counting a failure. The operation must enforce its own deadline."""


def retry[Result](
    policy: RetryPolicy, operation: Callable[[], Result], on_retry: Callable[[BaseException, float], None] | None = None
) -> Result:
    """Call `operation` until it returns, or until `policy` allows no more retries. Cancellation ends any delay.

    `on_retry` receives each error that will be retried, and the delay in seconds. The last error is raised, as a
    `RetriesExhaustedError` if it is a `TransientError`.
    """
    attempt_indices, retry_count = count(), 0
    while True:
        delay_seconds = get_backoff_delay(next(attempt_indices), policy.initial_delay_seconds, policy.max_delay_seconds)
        try:
            return operation()
        except NotReadyError:
            pass
        except (Exception, SystemExit) as error:
            is_retryable = is_transient(error) and not isinstance(error, RetriesExhaustedError)
            if retry_count >= policy.max_retries or not (is_retryable or policy.retries_all_errors):
                if is_retryable and isinstance(error, TransientError):
                    raise RetriesExhaustedError.from_error(error) from error
                raise
            raise_if_cancelled()
            retry_count += 1
            if on_retry:
                on_retry(error, delay_seconds)
        sleep_unless_cancelled(delay_seconds)


def create_asset_retry_policy(retries: int | None = None) -> RetryPolicy:
    """Return the policy for an asset's `retries` key. If the key is set, every error is retried."""
    max_retries = DEFAULT_RETRY_COUNT if retries is None else retries
    return RetryPolicy(max_retries, INITIAL_RETRY_DELAY_SECONDS, MAX_RETRY_DELAY_SECONDS, retries is not None)


def get_backoff_delay(attempt_index: int, initial_seconds: float, max_seconds: float) -> float:
    """Return the delay after an attempt: `initial_seconds` at index 0, then doubling up to `max_seconds`."""
    # The exponent is limited so that the product cannot overflow a float.
    return min(initial_seconds * 2.0 ** min(attempt_index, 30), max_seconds)


def is_transient(error: BaseException) -> bool:
    """Return whether a retry may succeed with no change to the inputs."""
    if isinstance(error, TransientError | ConnectionError | TimeoutError):
        return True
    return any(error_class.__name__ in LIBRARY_ERROR_NAMES for error_class in type(error).__mro__)
