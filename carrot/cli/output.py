"""Terminal output: progress bars, the results of a build, and text tables."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import override

import click

from carrot.engine.context import Outcome, ProgressCallback, ProgressReporter
from carrot.engine.executor import AssetResult

log = logging.getLogger("carrot")
# If more assets than this are up to date, only their count is logged.
MAX_LOGGED_FRESH_ASSETS = 20


class BuildReporter:
    """A reporter logs the results of consecutive builds, and prints their summary tables.

    The watcher builds many times. So a warning or error that the previous build also had is not logged again, and
    up-to-date assets are logged only for the first build, or the first after an error.
    """

    def __init__(self, print_tables: bool = True) -> None:
        self._print_tables = print_tables
        self._logged_messages: set[str] = set()
        self._is_first_build = True

    def report_results(self, results: list[AssetResult]) -> int:
        """Log the results of one build, and return the exit status: 1 if any asset has failures."""
        previous_messages, self._logged_messages = self._logged_messages, set()
        fresh_count = sum(result.status == "fresh" for result in results)
        needs_titles = sum(bool(result.outcome.tables) for result in results) > 1
        for result in results:
            outcome = result.outcome
            self._log_new_messages(logging.WARNING, outcome.warnings, previous_messages)
            self._log_new_messages(logging.ERROR, outcome.failures, previous_messages)
            if result.status == "fresh" and not self._is_first_build:
                continue
            if result.status == "fresh" and fresh_count <= MAX_LOGGED_FRESH_ASSETS:
                log.info("%s is up to date", result.name)
            elif result.status == "built":
                log.info("Built %s%s", result.name, _format_build_details(outcome))
            if self._print_tables and outcome.tables:
                if needs_titles:
                    click.echo(f"\n{result.key}")
                for table in outcome.tables:
                    click.echo(f"\n{format_table(table)}")
        if self._is_first_build and fresh_count > MAX_LOGGED_FRESH_ASSETS:
            log.info("%s assets and partitions are up to date", f"{fresh_count:,}")
        self._is_first_build = False
        return int(any(result.outcome.failures for result in results))

    def report_error(self, message: str) -> None:
        """Log an error that prevented a whole build, such as an invalid config."""
        if message not in self._logged_messages:
            log.error("%s The output is unchanged.", message)
        self._logged_messages.add(message)
        self._is_first_build = True

    def _log_new_messages(self, level: int, messages: list[str], previous_messages: set[str]) -> None:
        self._logged_messages.update(messages)
        for message in messages:
            if message not in previous_messages:
                log.log(level, "%s", message)


class JsonBuildReporter(BuildReporter):
    """This reporter prints the results as JSON, in place of the summary tables."""

    def __init__(self) -> None:
        super().__init__(print_tables=False)

    @override
    def report_results(self, results: list[AssetResult]) -> int:
        assets = [
            {
                "asset": result.key,
                "partition": result.partition,
                "status": result.status,
                "metadata": result.outcome.metadata,
                "warnings": result.outcome.warnings,
                "failures": result.outcome.failures,
            }
            for result in results
        ]
        click.echo(json.dumps({"assets": assets}, indent=2, default=str))
        return super().report_results(results)


def _format_build_details(outcome: Outcome) -> str:
    """Return the text that follows "Built <asset>" in the log."""
    details = " in part" if outcome.failures else ""
    # A plugin's metadata may have any type under these keys.
    record_counts, row_count = outcome.metadata.get("records"), outcome.metadata.get("row_count")
    if isinstance(record_counts, dict) and set(map(type, record_counts.values())) == {int}:
        details += f", with {sum(record_counts.values()):,} rows in total"
    elif type(row_count) is int:
        details += f", with {row_count:,} {'row' if row_count == 1 else 'rows'}"
    if any(outcome.metadata.get(key) is False for key in ("downloaded", "pulled")):
        details += "; nothing new was fetched"
    return details


def format_table(table: list[list[str | int]]) -> str:
    """Format `table` as aligned text. Its first row is the header, and columns with integers are right-aligned."""
    padded_columns = []
    for column in zip(*table, strict=True):
        header, *texts = (f"{value:,}" if type(value) is int else str(value) for value in column)
        width = max(map(len, (header, *texts)))
        pad = str.rjust if any(isinstance(value, int) for value in column) else str.ljust
        padded_columns.append([pad(text, width) for text in (header, "-" * width, *texts)])
    return "\n".join("  ".join(row).rstrip() for row in zip(*padded_columns, strict=True))


class ProgressBars(ProgressReporter):
    """This reporter draws a progress bar on stderr, and erases it when the work ends."""

    @override
    @contextmanager
    def track_progress(self, title: str, total: float) -> Iterator[ProgressCallback]:
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as progress:
            task_id = progress.add_task(title, total=total)
            yield lambda amount: progress.advance(task_id, amount)


def create_progress_reporter() -> ProgressReporter:
    """Return progress bars if stderr is a terminal, and otherwise a reporter that shows nothing."""
    return ProgressBars() if sys.stderr.isatty() else ProgressReporter()
