"""Sends the records of the logger `carrot` to stderr, to a log file, or to both."""

import logging
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TextIO

from carrot.errors import ConfigError, format_os_error

LOG_FORMATTER = logging.Formatter("%(asctime)s - %(name)s - %(levelname)s - %(message)s", "%F %T")
MAX_LOG_BYTES = 10 << 20
LOG_BACKUP_COUNT = 5
log = logging.getLogger("carrot")


class StderrHandler(logging.Handler):
    """The handler looks up `sys.stderr` for each record, as a progress bar replaces it to print above the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr, flush=True)


def configure_logging(debug: bool) -> None:
    """Replace all handlers with one that writes to stderr."""
    for handler in log.handlers[:]:
        log.removeHandler(handler)
        handler.close()
    _add_handler(StderrHandler())
    log.setLevel(logging.DEBUG if debug else logging.INFO)


def enable_debug_logging() -> None:
    """Lower the log level to DEBUG, and keep the current handlers."""
    log.setLevel(logging.DEBUG)


def stop_logging_to_stderr() -> None:
    """Remove the stderr handler. A daemon's stderr is its log file, so records would appear there twice."""
    log.handlers = [handler for handler in log.handlers if not isinstance(handler, StderrHandler)]


def open_log_file(path: Path) -> TextIO:
    """Open `path` for appending, and raise `ConfigError` if that fails."""
    try:
        return path.open("a", encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write the log {format_os_error(error)}. Correct --log-file.") from None


def log_to_file(path: Path, descriptors: Collection[int] = ()) -> None:
    """Append log records to `path`. Warnings and errors also continue to go to stderr.

    Args:
        descriptors: File descriptors to redirect to the new file whenever another program rotates the log.
    """
    from carrot.cli.log_file import LogFileHandler

    open_log_file(path).close()
    for handler in log.handlers:
        handler.setLevel(logging.WARNING)
    _add_handler(LogFileHandler(path, MAX_LOG_BYTES, LOG_BACKUP_COUNT, descriptors))


def _add_handler(handler: logging.Handler) -> None:
    handler.setFormatter(LOG_FORMATTER)
    log.addHandler(handler)
