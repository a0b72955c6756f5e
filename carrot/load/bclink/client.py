"""Runs the command-line programs of a BCLink host, and waits for the reports of its upload jobs."""

import logging
import re
import shlex
import subprocess
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Annotated

from carrot.config.connections import BclinkConfig
from carrot.engine.stored_models import FORBID_UNKNOWN_KEYS, stored_as
from carrot.errors import CarrotError
from carrot.files import open_private_log

log = logging.getLogger(__name__)

MIN_POLL_SECONDS, MAX_POLL_SECONDS = 0.05, 5
# A job report that still has no row summary after this long is taken as complete, and means that the job failed.
REPORT_TIMEOUT_SECONDS = 5
SOURCE_PATTERN = re.compile(r">>> From:[ \t]*(\S.*)")
SUCCESS_PATTERN = re.compile(r"^\s*--> OK\s*$", re.MULTILINE)
DISCARDED_PATTERN = re.compile(r"(\d+) data row\(s\) discarded")
FAILURE_PATTERN = re.compile(r"FAIL|ERROR|ABORT|CANCEL", re.IGNORECASE)


class BclinkClient:
    """Each method runs a program on the host. In a dry run, the command is only logged, and its output is empty.

    A `table_name` here is always the host's physical name.
    """

    def __init__(self, settings: BclinkConfig, private_log_path: Path) -> None:
        self.settings, self._private_log_path = settings, private_log_path
        self._gui_user_option, self._database_option = f"--user={settings.gui_user}", f"--database={settings.database}"

    def select_rows(self, sql: str, max_splits: int = -1) -> list[list[str]]:
        """Return a query's rows as text. `max_splits` allows the last column to contain tabs."""
        # The first line is the header, which a result with no rows may lack.
        lines = self._run_sql(sql, logging.DEBUG).rstrip("\n").split("\n")[1:]
        return [line.split("\t", max_splits) for line in lines]

    def delete_rows(self, table_name: str, condition: str) -> None:
        """Delete the rows that match the SQL `condition`."""
        self._run_sql(f"DELETE FROM {table_name} WHERE {condition} ", logging.INFO)

    def delete_all_rows(self, table_name: str) -> None:
        """Empty the table, including any rows that other loaders wrote."""
        self._run_command("datasettool2", "delete-all-rows", table_name, self._database_option)

    def has_table(self, table_name: str) -> bool:
        """Return whether the table exists. A dry run assumes that it does."""
        subquery = f"SELECT 1 FROM information_schema.tables WHERE table_name = '{table_name}'"
        rows = self.select_rows(f"SELECT EXISTS ({subquery} )")
        return self.settings.dry_run or (bool(rows) and rows[0][0].strip() in ("1", "t"))

    def get_column_names(self, table_name: str) -> set[str]:
        """Return the table's column names, in lower case."""
        sql = f"SELECT column_name FROM INFORMATION_SCHEMA. COLUMNS WHERE table_name = '{table_name}' "
        return {name.strip().lower() for name, *_ in self.select_rows(sql)}

    def create_table(self, table_name: str, form_name: str) -> None:
        """Create a table from a form, which is BCLink's term for a table definition."""
        options = (f"--table={table_name}", f"--setname={table_name.upper()}", self._gui_user_option)
        self._run_command("dataset_tool", "--create", *options, f"--form={form_name.upper()}", self.settings.database)

    def queue_upload(self, table_name: str, path: Path) -> None:
        """Queue a job that appends the TSV file `path` to the table. See `wait_for_job_report`."""
        options = (f"--table={table_name}", self._gui_user_option, f"--data_file={path.absolute()}")
        self._run_command("dataset_tool", "--load", *options, "--support", "--bcqueue", self.settings.database)

    def get_job_statuses(self, table_name: str) -> dict[str, str]:
        """Return the status of each job that has updated the table, by job id."""
        options = (f"--dataset={table_name}", self._gui_user_option, self._database_option)
        output = self._run_command("datasettool2", "list-updates", *options, log_level=logging.DEBUG)
        header, *rows = ([value.strip() for value in line.split("\t")] for line in output.split("\n"))
        updates = (dict(zip(header, row, strict=False)) for row in rows)
        return {update["JOB"]: update.get("STATUS", "") for update in updates if update.get("JOB", "").isdecimal()}

    def wait_for_job_report(self, upload: PendingUpload, timeout_seconds: float) -> JobReport | None:
        """Poll for the report of the job that loads `upload`. Return None if `timeout_seconds` elapses first.

        The host does not return a job id. So the job is the first new one whose report names no other source file.
        """
        deadline, poll_interval = time.monotonic() + timeout_seconds, MIN_POLL_SECONDS
        report_timeout = min(REPORT_TIMEOUT_SECONDS, timeout_seconds / 2)
        first_seen_times: dict[str, float] = {}
        while True:
            statuses = self.get_job_statuses(upload.table)
            for job_id in sorted(statuses.keys() - set(upload.earlier_job_ids), key=int):
                path = self.settings.jobs_folder / f"job{job_id}" / f"cover.{job_id}"
                text = path.read_text(errors="replace") if path.exists() else ""
                sources, has_failed = SOURCE_PATTERN.findall(text), bool(FAILURE_PATTERN.search(statuses[job_id]))
                is_other_upload = sources and not any(upload.file_name in source for source in sources)
                if is_other_upload or not (text or has_failed):
                    continue
                age = time.monotonic() - first_seen_times.setdefault(job_id, time.monotonic())
                if "row(s)" in text or (text and has_failed) or age > report_timeout:
                    return JobReport(job_id, path, _parse_job_error(text, has_failed))
            if time.monotonic() > deadline:
                return None
            time.sleep(min(poll_interval, timeout_seconds))
            poll_interval = min(poll_interval * 1.5, MAX_POLL_SECONDS)

    def _run_sql(self, sql: str, log_level: int) -> str:
        options = (f"--user={self.settings.user}", f"--query={sql}")
        return self._run_command("bc_sqlselect", *options, self.settings.database, log_level=log_level)

    def _run_command(self, *command: str, log_level: int = logging.INFO) -> str:
        command_text, timeout = shlex.join(map(_redact_ids, command)), self.settings.timeout
        if self.settings.dry_run:
            log.info("Dry run: %s", command_text)
            return ""
        log.log(log_level, "%s", command_text)
        try:
            result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
        except FileNotFoundError:
            hint = "Run carrot on the BCLink host, as the user that has its programs, or set `dry_run: true`."
            raise CarrotError(f"{command[0]} is not on the PATH. {hint}") from None
        except subprocess.TimeoutExpired:
            hint = "Check the BCLink host, and run again."
            raise CarrotError(f"{command[0]} gave no reply within `timeout`, {timeout:g} seconds. {hint}") from None
        if result.returncode or b"ERROR" in result.stderr:
            # The host's messages may quote rows.
            with open_private_log(self._private_log_path) as file:
                file.write(f"\n--- {datetime.now():%F %T} {command_text}\n".encode() + result.stdout + result.stderr)
            raise CarrotError(f"`{command_text}` failed. See {self._private_log_path} for its output.")
        return result.stdout.decode(errors="replace")


@FORBID_UNKNOWN_KEYS
@dataclass
class PendingUpload:
    """A pending upload is saved in the manifest before it is queued, so that a later run can find its job."""

    table: Annotated[str, stored_as("table")]
    # Unique among all uploads.
    file_name: Annotated[str, stored_as("file")]
    earlier_job_ids: Annotated[list[str], stored_as("earlier_jobs")]
    is_queued: Annotated[bool, stored_as("is_queued")] = False


@dataclass(frozen=True)
class JobReport:
    """A job report is the result of a finished upload."""

    job_id: str
    path: Path
    # None if the job succeeded.
    error_message: str | None


def _redact_ids(argument: str) -> str:
    """Remove a query's WHERE clause if it lists keys, which may be person ids."""
    has_ids = argument.startswith("--query=") and (" BETWEEN " in argument or " IN (" in argument)
    return f"{argument.split(' WHERE ')[0]} WHERE ..." if has_ids else argument


def _parse_job_error(report_text: str, has_failed: bool) -> str | None:
    if (match := DISCARDED_PATTERN.search(report_text)) and int(match[1]):
        return f"discarded {int(match[1]):,} rows"
    return "failed" if has_failed or not SUCCESS_PATTERN.search(report_text) else None
