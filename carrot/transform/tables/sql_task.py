"""The task that runs a user's SQL script in one transaction, so that the script can run again after any change."""

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr

from carrot.config.base import parse_user_path
from carrot.engine.context import Context, Outcome
from carrot.engine.ledger import Ledger
from carrot.engine.managed_files import RecordedFile
from carrot.engine.task import TaskIO
from carrot.engine.templating import ParameterTemplate
from carrot.errors import CarrotError, ConfigError
from carrot.load.warehouse.base import translate_database_errors
from carrot.load.warehouse.task import TableAccess, TableVersions, WarehouseTask
from carrot.load.warehouse.transaction import WarehouseTransaction, get_asset_record_key, open_transaction
from carrot.sql.identifiers import TableName, quote_literal
from carrot.sql.script import SqlScript, SqlStatement, read_sql_file

# The options with which COPY writes a directory of files.
DIRECTORY_EXPORT_PATTERN = re.compile(r"(?i)\b(PARTITION_BY|PER_THREAD_OUTPUT|FILE_SIZE_BYTES)\b")


class SqlTask(WarehouseTask):
    """Runs the SQL in `query`, or in the file that it names. Its dependencies are inferred from the SQL."""

    fingerprint_id = "Query"

    query: ParameterTemplate
    """One or more SQL statements, in the warehouse's dialect."""
    is_file: bool = False
    """If true, `query` is the path of a UTF-8 file of SQL."""

    _script: SqlScript | None = PrivateAttr(None)

    def get_definition_files(self) -> Iterable[Path]:
        return [self._script_path] if self._script_path else []

    def get_script(self, ledger: Ledger) -> SqlScript:
        """Return the analyzed script, which is read once."""
        if not self._script:
            self._script = self.parse_script(ParameterTemplate(self._read_sql(), self.query.renderer), ledger)
        return self._script

    def get_table_access(self, ledger: Ledger) -> TableAccess:
        script = self.get_script(ledger)
        if not script.statements:
            raise ConfigError("the SQL has no statement. Write one.")
        derived_tables = {statement.created_relation for statement in script.statements if statement.is_derived}
        derived_tables.update(name for statement in script.statements for name in statement.creates)
        return TableAccess(
            script.input_files,
            script.reads,
            script.creates,
            script.modifies,
            editable_tables=set(script.creates) - derived_tables,
            output_files=script.output_files,
            is_complete=not (script.is_opaque or script.is_volatile),
            drops=script.drops,
        )

    def get_definition(self, ledger: Ledger) -> object:
        return self.get_script(ledger).digest

    def get_io(self, context: Context) -> TaskIO:
        task_io, script = super().get_io(context), self.get_script(context.ledger)
        prefix = f"{self.warehouse.dialect} function "
        creates = [*task_io.creates, *(prefix + name for name in script.defined_functions)]
        calls = [prefix + name for name in script.called_functions]
        return replace(task_io, creates=creates, called_functions=calls, is_append_only=script.is_append_only)

    def can_append(self, context: Context) -> bool:
        return self.get_script(context.ledger).is_opaque

    def get_output_signature(self, context: Context) -> str:
        tokens, script = [super().get_output_signature(context)], self.get_script(context.ledger)
        if not context.partition_key:
            record = self.warehouse.get_catalog(context.ledger).records.get(get_asset_record_key(context.asset_key))
            tokens += [record.version_token] if record else []
            # A table that the script both reads and modifies can only be compared with its state after the last run.
            if script.creates or script.output_files:
                tokens += map(TableVersions(self.warehouse, context).get_external_token, script.read_write_tables)
        return " ".join(tokens)

    def run(self, context: Context) -> Outcome:
        script = self.get_script(context.ledger)
        is_read_only = all(statement.is_query for statement in script.statements)
        written_tables = None if is_read_only else [*script.creates, *script.modifies]
        # A single file is written to a temporary path, and renamed once the checks have passed.
        has_directory_export = any(DIRECTORY_EXPORT_PATTERN.search(statement.sql) for statement in script.statements)
        try:
            with open_transaction(self.warehouse, context, written_tables) as transaction, ExitStack() as exports:
                if script.is_opaque or script.has_session_state:
                    transaction.database.schedule_session_reset()
                temporary_paths = {
                    path: exports.enter_context(RecordedFile(path, context.ledger).open_replacement()).name
                    for path in ([] if has_directory_export else script.output_files)
                }
                query_metadata = ScriptExecutor(script, transaction, temporary_paths, self._script_path).run()
                table_metadata = self._record_tables(transaction, script, context.ledger)
                if not (is_read_only or written_tables):
                    transaction.record_asset_run()
                return self.check_and_build_outcome(transaction, context, query_metadata or table_metadata)
        finally:
            if script.is_opaque:
                self.warehouse.invalidate_catalog()
            if script.is_opaque or script.has_session_state:
                self.warehouse.release_connections()

    def _record_tables(self, transaction: WarehouseTransaction, script: SqlScript, ledger: Ledger) -> dict[str, Any]:
        """Record the tables that `script` wrote, and return the metadata of the last one that it created."""
        editable_tables, row_count = self.get_table_access(ledger).editable_tables, None
        for name in script.creates:
            row_count = transaction.record_created(name, script.digest, is_derived=name not in editable_tables)
        for name in script.modifies:
            transaction.record_modified(name)
        return {} if row_count is None else {"row_count": row_count, "table": str(script.creates[-1])}

    @property
    def _script_path(self) -> Path | None:
        if not self.is_file:
            return None
        return parse_user_path(self.query.renderer.render_text(self.query.text).strip() or ".")

    def _read_sql(self) -> str:
        if path := self._script_path:
            return read_sql_file(path, "Correct `query`.")
        if (text := self.query.text).strip().endswith(".sql") and len(text.split()) == 1:
            raise ConfigError("`query` names a file. Add `is_file: true`.")
        return text


@dataclass
class ScriptExecutor:
    """Runs a script's statements, and replaces the relations that an earlier run created."""

    script: SqlScript
    transaction: WarehouseTransaction
    # The path to write each export to instead.
    temporary_paths: dict[Path, str]
    script_path: Path | None
    # On exit, recreates carrot's views of the dropped relations.
    _view_restorers: ExitStack = field(default_factory=ExitStack)

    def run(self) -> dict[str, Any]:
        """Run all statements, and return the metadata of the last one if it is a query."""
        metadata: dict[str, Any] = {}
        with self._view_restorers:
            # A table cannot be replaced while a later table refers to it, so all are dropped first, in reverse.
            for statement in reversed(self.script.statements) if self.script.has_foreign_keys else ():
                name = statement.created_relation
                if name and name in self.script.creates and self.transaction.catalog.get_relation(name):
                    self._check_replaceable(statement, name)
                    with self._translate_errors(statement):
                        self._drop_preserving_views(name)
            for statement in self.script.statements:
                with self._translate_errors(statement):
                    metadata = self._execute_statement(statement)
        return metadata

    def _translate_errors(self, statement: SqlStatement) -> AbstractContextManager[None]:
        path, line = self.script_path, statement.line_number
        return translate_database_errors(f"{path}:{line}" if path else f"the statement at line {line} of `query`")

    def _execute_statement(self, statement: SqlStatement) -> dict[str, Any]:
        transaction, sql = self.transaction, self._redirect_exports(statement.sql)
        if statement.is_query:
            row_count, column_names = transaction.database.run_and_measure_query(sql)
            return {"row_count": row_count, "column_names": column_names}
        if statement.created_relation and self._try_create_relation(statement, statement.created_relation):
            return {}
        if len(statement.drops) == 1 and not statement.creates and transaction.has_only_owned_views(*statement.drops):
            self._drop_preserving_views(*statement.drops)
            return {}
        for name in filter(transaction.catalog.get_record, statement.creates):
            self._drop_preserving_views(name)
        transaction.query(sql)
        if statement.changes_catalog:
            transaction.refresh_catalog()
        return {}

    def _redirect_exports(self, sql: str) -> str:
        """Replace each string literal that names an export with its temporary path."""

        def redirect_literal(literal: re.Match[str]) -> str:
            temporary_path = self.temporary_paths.get(Path(literal[1].replace("''", "'")))
            return quote_literal(temporary_path) if temporary_path else literal[0]

        return re.sub(r"'((?:[^']|'')*)'", redirect_literal, sql) if self.temporary_paths else sql

    def _drop_preserving_views(self, name: TableName) -> None:
        self._view_restorers.enter_context(self.transaction.replace_relation(name))

    def _try_create_relation(self, statement: SqlStatement, name: TableName) -> bool:
        """Create a table, or replace a view. Return False if the statement should instead run as it is written."""
        transaction, body = self.transaction, self._redirect_exports(statement.body)
        if old := transaction.catalog.get_relation(name):
            self._check_replaceable(statement, name)
        if statement.relation_type == "table":
            transaction.create_table(name, body)
        elif old and not (statement.has_or_replace and old.relation_type == statement.relation_type == "view"):
            self._drop_preserving_views(name)
            transaction.query(f"CREATE {statement.relation_type} {name.sql} {body}")
            transaction.refresh_catalog()
        else:
            return False
        return True

    def _check_replaceable(self, statement: SqlStatement, name: TableName) -> None:
        """Raise `CarrotError` if replacing the existing relation `name` would lose rows without OR REPLACE."""
        record = self.transaction.catalog.get_record(name)
        if statement.has_or_replace or (record and statement.is_derived):
            return
        if record and record.checksum == self.transaction.database.compute_checksum(name):
            return
        cause = "its rows have changed since this asset created it" if record else "carrot did not create it"
        hint = "Write CREATE OR REPLACE to replace it, or CREATE TABLE IF NOT EXISTS to keep it."
        raise CarrotError(f"{name} exists, and {cause}. {hint}")
