"""Stops a run promptly on SIGTERM or SIGINT. Stopping is safe at any point, since success is recorded last."""

import logging
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

CANCEL_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# A signal that arrives while a lock is being acquired can leave it held, and cleanup would then deadlock.
CLEANUP_TIMEOUT_SECONDS = 15
# The timeout of each wait on the main thread. Python runs a signal's handler only between calls, and an untimed wait
# misses a signal that arrives just before it starts, or that the kernel delivers to another thread.
SIGNAL_POLL_SECONDS = 0.1
CANCELLED_MESSAGE = "Stopped before the end. The next run finishes the work."
_cancel_event = threading.Event()


class Cancelled(BaseException):
    """The run was cancelled. This is not an `Exception`, so that failure handlers do not catch it."""


def raise_if_cancelled() -> None:
    """Raise `Cancelled` after a signal. Worker threads poll this, since signal handlers run in the main thread."""
    if _cancel_event.is_set():
        raise Cancelled


def sleep_unless_cancelled(seconds: float) -> None:
    """Sleep for `seconds`, or raise `Cancelled` as soon as a signal arrives."""
    _cancel_event.wait(seconds)
    raise_if_cancelled()


def disable_system_call_restart() -> None:
    """Make SIGINT interrupt blocking system calls again. Call it after importing Polars, which sets SA_RESTART."""
    signal.siginterrupt(signal.SIGINT, True)


def _exit_immediately(signal_number: int, frame: object) -> None:
    logging.getLogger("carrot").error(CANCELLED_MESSAGE)
    os._exit(1)


@contextmanager
def cancel_on_signals() -> Iterator[None]:
    """Raise `Cancelled` at the first signal. The process must then exit within `CLEANUP_TIMEOUT_SECONDS`."""

    def handle_signal(signal_number: int, frame: object) -> None:
        if not _cancel_event.is_set():
            signal.signal(signal.SIGALRM, _exit_immediately)
            signal.alarm(CLEANUP_TIMEOUT_SECONDS)
            _cancel_event.set()
            raise Cancelled(signal_number)

    previous_handlers = {signal_number: signal.signal(signal_number, handle_signal) for signal_number in CANCEL_SIGNALS}
    try:
        yield
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
        _cancel_event.clear()


@contextmanager
def interrupt_on_signals(interrupt: Callable[[], None]) -> Iterator[None]:
    """Call `interrupt` on another thread at a signal, whose Python handler cannot run during a library's call."""
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, False)

    def read_signals() -> None:
        with os.fdopen(read_fd, "rb", buffering=0) as pipe:
            while signal_byte := pipe.read(1):
                if signal_byte[0] in CANCEL_SIGNALS:
                    interrupt()

    previous_fd = signal.set_wakeup_fd(write_fd)
    threading.Thread(target=read_signals, daemon=True).start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous_fd)
        os.close(write_fd)
