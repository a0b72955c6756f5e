"""Runs one build step: checks whether it is stale, runs its task with retries, and records the run in the ledger."""

import inspect
import logging
import time
import traceback
from annotationlib import Format
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Literal
from uuid import uuid4

from carrot.engine.cancellation import raise_if_cancelled
from carrot.engine.context import Context, Outcome, current_context
from carrot.engine.fingerprint import (
    ALWAYS_RUNS_REASON,
    BEING_WRITTEN,
    StalenessResult,
    compute_fingerprint,
    compute_staleness,
    create_step_context,
    create_step_task,
)
from carrot.engine.ledger import MAX_HISTORY_LENGTH, RunRecord
from carrot.engine.planner import BuildStep
from carrot.engine.plugins import wrap_plugin_error
from carrot.engine.retries import is_transient, retry
from carrot.engine.stored_models import parse_stored
from carrot.engine.task import Task
from carrot.engine.templating import redact_secrets
from carrot.errors import CarrotError, ConfigError, format_error, format_os_error
from carrot.files import compute_digest, open_private_log

# Users see this name in their logs, so it does not change with the module's.
log = logging.getLogger("carrot.engine.runner")

# `blocked`: a parent failed. `waiting`: an input is still being written. These are `--json` values.
type StepStatus = Literal["built", "fresh", "failed", "blocked", "waiting"]


@dataclass(frozen=True)
class AssetResult:
    """The result of one step: an asset, or one of its partitions."""

    key: str
    status: StepStatus
    outcome: Outcome
    partition: str | None = None
    # Whether a failed step may succeed with no change to its inputs.
    is_retryable: bool = False

    @property
    def name(self) -> str:
        return f"{self.key}[{self.partition}]" if self.partition else self.key


class StepExecutor:
    """Brings one step up to date."""

    def __init__(self, step: BuildStep, context: Context, run_timestamp: float) -> None:
        self._step, self._asset, self._run_timestamp = step, step.asset, run_timestamp
        self._context = create_step_context(step, context)
        # The key of the step's failure in `Context.failure_cache`, once the fingerprint is computed.
        self._fingerprint_digest = ""

    def execute(self) -> AssetResult:
        """Build the step if it is stale. A failure is returned, unless the asset's policy lets it end the build."""
        policy = self._asset.policy
        with current_context.set(self._context):
            try:
                return retry(self._asset.retry_policy, self._build_if_stale, self._log_retry)
            except (Exception, SystemExit) as error:
                is_task_failure = isinstance(error, CarrotError | OSError) and not isinstance(error, ConfigError)
                if not (is_task_failure or policy.isolates_failures):
                    raise
                raise_if_cancelled()
                message = self._log_failure(error)
                is_retryable = policy.assumes_transient_failures or is_transient(error)
        self._context.failure_cache.set_message(
            self._step.identity, self._fingerprint_digest, None if is_retryable else message
        )
        return self._create_result("failed", Outcome(failures=[message]), is_retryable)

    def _build_if_stale(self) -> AssetResult:
        step, context = self._step, self._context
        with self._asset.task.lock_output(context):
            staleness = compute_staleness(step, context, self._run_timestamp)
            context.ledger.flush_caches()
            if staleness.last_run and not staleness.reasons:
                return self._create_result("fresh", parse_stored(Outcome, staleness.last_run.outcome))
            if self._asset.policy.waits_for_inputs and BEING_WRITTEN in staleness.fingerprint.values():
                return self._create_result("waiting", Outcome())
            self._fingerprint_digest = compute_digest(staleness.fingerprint)
            cached_failure = context.failure_cache.get_message(step.identity, self._fingerprint_digest)
            if cached_failure and staleness.reasons != [ALWAYS_RUNS_REASON]:
                return self._create_result("failed", Outcome(failures=[cached_failure]))
            log.info("Building %s: %s", step.name, "; ".join(staleness.reasons))
            outcome = self._build_step(staleness)
            context.failure_cache.set_message(step.identity, self._fingerprint_digest, None)
            return self._create_result("built", outcome)

    def _build_step(self, staleness: StalenessResult) -> Outcome:
        """Run the task. Success is recorded last, so that a killed run leaves the step stale."""
        step, context, start_time = self._step, self._context, time.time()
        self._restore_parents()
        self._rerun_parents(staleness.last_run)
        task, template_context = create_step_task(step, context, self._run_timestamp)
        fingerprint = staleness.fingerprint
        if template_context.uses_run_time:
            fingerprint, _ = compute_fingerprint(step, task, context)
        last_run = staleness.last_run or RunRecord({}, "", 0, Outcome().serialize_fields())
        context.is_reload = staleness.is_reload

        # A killed run may have changed the output, so the previous success is withdrawn first. A reload keeps the
        # previous fingerprint, so that its retry is a reload too.
        outcome = Outcome(last_run.outcome["metadata"], failures=["The run did not finish."])
        record = replace(
            last_run, finished_at=time.time(), outcome=outcome.serialize_fields(), run_timestamp=self._run_timestamp
        )
        if not staleness.is_reload:
            record = replace(record, fingerprint={}, output_signature="")
        context.ledger.record_run(step.identity, record)
        try:
            outcome = self._run_task(task)
        except (Exception, SystemExit) as error:
            raise_if_cancelled()
            message, _ = self._format_failure(error)
            self._record_finished_run(record, replace(outcome, failures=[message]), start_time)
            raise

        # If an input changed during the run, the step stays stale.
        is_up_to_date = not outcome.failures and BEING_WRITTEN not in fingerprint.values()
        is_up_to_date = is_up_to_date and fingerprint == compute_fingerprint(step, task, context).digests
        signature = task.get_output_signature(context) if is_up_to_date else ""
        is_output_unchanged = staleness.is_reload and signature == last_run.output_signature
        version = task.get_result_version(context) or (last_run.result_version if is_output_unchanged else uuid4().hex)
        fingerprint = fingerprint if is_up_to_date else {}
        record = replace(record, fingerprint=fingerprint, output_signature=signature, result_version=version)
        self._record_finished_run(record, outcome, start_time)
        return outcome

    def _record_finished_run(self, record: RunRecord, outcome: Outcome, start_time: float) -> None:
        now = time.time()
        history = [(now, round(now - start_time, 3), not outcome.failures), *record.history][:MAX_HISTORY_LENGTH]
        record = replace(record, finished_at=now, outcome=outcome.serialize_fields(), history=history)
        self._context.ledger.record_run(self._step.identity, record)

    def _get_parent_runs(self, keys: tuple[str, ...]) -> list[tuple[StepExecutor, RunRecord]]:
        """Return an executor and the last run for each parent step of the assets `keys` that has run."""
        context = replace(self._context, clean=False)
        parents = [parent for key in keys for parent in self._step.parents if parent.asset.key == key]
        runs = ((parent, context.ledger.get_last_run(parent.identity)) for parent in parents)
        return [(StepExecutor(parent, context, self._run_timestamp), run) for parent, run in runs if run]

    def _restore_parents(self) -> None:
        """Recreate each ephemeral input that has been overwritten or dropped."""
        for parent, parent_run in self._get_parent_runs(self._asset.parents_to_restore):
            task, _ = create_step_task(parent._step, parent._context, parent_run.run_timestamp)
            if task.get_output_signature(parent._context) != parent_run.output_signature:
                parent._repeat_run(parent_run, f"{self._step.name} needs its output")

    def _rerun_parents(self, last_run: RunRecord | None) -> None:
        """Recreate the tables that the step has already modified, since a build from scratch modifies them once."""
        parent_runs = self._get_parent_runs(self._asset.parents_to_rerun)
        if last_run and any(parent_run.finished_at < last_run.finished_at for _, parent_run in parent_runs):
            for parent, parent_run in parent_runs:
                parent._context.clean = True
                parent._repeat_run(parent_run, f"{self._step.name} has to alter its table again")

    def _repeat_run(self, last_run: RunRecord, reason: str) -> None:
        """Reproduce `last_run`. Its result version is kept, so that the dependent assets do not become stale."""
        log.info("Building %s: %s", self._step.name, reason)
        self._restore_parents()
        task, _ = create_step_task(self._step, self._context, last_run.run_timestamp)
        self._run_task(task)
        record = replace(last_run, output_signature=task.get_output_signature(self._context), finished_at=time.time())
        self._context.ledger.record_run(self._step.identity, record)

    def _run_task(self, task: Task) -> Outcome:
        context = self._context
        # The task needs these unlocked, and may change them in ways that their caches do not reflect.
        resources = [
            resource for resource in context.resources.values() if task.can_open_database(resource.database_path)
        ]
        run: Callable[..., object] = task.run
        for resource in resources:
            resource.release_connections()
        try:
            with current_context.set(context):
                result = run(context) if inspect.signature(run, annotation_format=Format.STRING).parameters else run()
        finally:
            for resource in resources:
                resource.release_connections()
        if isinstance(result, Outcome):
            return result
        if result is None or isinstance(result, dict):
            return Outcome({str(key): value for key, value in (result or {}).items()})
        raise CarrotError("its `run` must return a dict of metadata, or nothing.")

    def _format_failure(self, error: BaseException) -> tuple[str, str]:
        """Return the message to show for `error`, and the details that only the private log may hold."""
        asset, details = self._asset, ""
        if asset.custom_task_class and not isinstance(error, CarrotError):
            error = wrap_plugin_error(error, asset.custom_task_class)
        message = format_error(error)
        if isinstance(error, OSError):
            message = f"{format_os_error(error)}. Fix that and run again; nothing was lost."
        elif asset.policy.isolates_failures:
            details = error.details if isinstance(error, CarrotError) else "".join(traceback.format_exception(error))
        if details:
            message += f" See {self._context.private_log_path} for details."
        return redact_secrets(message, asset.secrets), details

    def _log_failure(self, error: BaseException) -> str:
        """Write the details of `error` to the private log, and return its message."""
        log.debug("%s failed", self._step.name, exc_info=error)
        message, details = self._format_failure(error)
        if details:
            heading = f"--- {datetime.now():%F %T} {self._context.partition_key or self._asset.key}"
            with open_private_log(self._context.private_log_path) as file:
                file.write(f"\n{heading}\n{details}\n".encode(errors="replace"))
        return message

    def _log_retry(self, error: BaseException, delay_seconds: float) -> None:
        log.warning("%s: %s Trying again in %g s.", self._step.name, self._log_failure(error), delay_seconds)

    def _create_result(self, status: StepStatus, outcome: Outcome, is_retryable: bool = False) -> AssetResult:
        if self._asset.policy.prefixes_messages:
            warnings = [f"{self._step.name}: {warning}" for warning in outcome.warnings]
            failures = [f"{self._step.name}: {failure}" for failure in outcome.failures]
            outcome = replace(outcome, warnings=warnings, failures=failures)
        return AssetResult(self._asset.key, status, outcome, self._context.partition_key, is_retryable)
