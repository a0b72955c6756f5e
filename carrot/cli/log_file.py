"""A log file that is rotated by size, and reopened when another program rotates it.

This is separate from `logging_setup` so that only runs with a log file import `logging.handlers`.
"""

import logging
import os
import shutil
from collections.abc import Collection
from contextlib import suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path


class LogFileHandler(RotatingFileHandler):
    """The handler writes each record to the file that is currently at `path`, even after a rename."""

    def __init__(self, path: Path, max_bytes: int, backup_count: int, descriptors: Collection[int]) -> None:
        """Open `path`. When it is reopened, `descriptors`, such as a daemon's stdout, are redirected to it too."""
        super().__init__(path, "a", max_bytes, backup_count, "utf-8", errors="backslashreplace")
        self._descriptors = descriptors

    def emit(self, record: logging.LogRecord) -> None:
        # If no new file can be opened, the record is written to the renamed file.
        with suppress(OSError):
            self._reopen_if_renamed()
        super().emit(record)

    def rotate(self, source: str, dest: str) -> None:
        """Copy `source` and truncate it instead of renaming it, so that `tail -f` keeps working."""
        shutil.copyfile(source, dest)
        os.truncate(source, 0)

    def _reopen_if_renamed(self) -> None:
        if self.stream is None:
            return
        with suppress(FileNotFoundError):
            if os.path.samestat(Path(self.baseFilename).stat(), os.fstat(self.stream.fileno())):
                return
        old_stream, self.stream = self.stream, self._open()
        for descriptor in self._descriptors:
            os.dup2(self.stream.fileno(), descriptor)
        old_stream.close()
