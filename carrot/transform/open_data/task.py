"""The base class of the `socrata` and `census` tasks, and the run that they share."""

from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from shutil import rmtree
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, field_validator

from carrot.config.base import StringList, UserPath
from carrot.engine.context import Context, Outcome
from carrot.engine.ledger import Ledger
from carrot.engine.templating import ParameterRenderer, ParameterTemplate
from carrot.errors import CarrotError, ConfigError
from carrot.extract.portals.base import PortalDatasetInfo, PortalSource
from carrot.files import compute_digest, create_private_directory, write_atomically
from carrot.load.warehouse.checks import run_checks
from carrot.load.warehouse.task import TableAccess, TableVersions, WarehouseTask
from carrot.load.warehouse.transaction import open_transaction
from carrot.sql.script import SqlScript
from carrot.transform.open_data import sql_template
from carrot.transform.open_data.clean_tables import CleanTableBuilder
from carrot.transform.open_data.column_types import ExtractedRows, format_cast
from carrot.transform.open_data.raw_merge import RawMergeCounts, RawMerger
from carrot.transform.open_data.sql_template import SqlTypesByColumn, choose_column_type, read_sql_if_exists
from carrot.transform.open_data.tables import AUDIT_COLUMNS, CHECK_LOG_TABLE, TableLayers, insert_source_check

if TYPE_CHECKING:
    from carrot.transform.open_data.staged_extract import StagedExtract

# With the suffix `_standardized`, this reaches PostgreSQL's limit of 63 bytes.
MAX_TABLE_NAME_LENGTH = 50


class OpenDataTask(WarehouseTask):
    """A subclass for one portal implements `create_source` and `get_request_params`."""

    table_name: str
    """The base name of the raw, standardized and clean tables."""
    key: StringList = ()
    """The columns that identify a record. The clean table has one row for each key."""
    optional_columns: StringList = ()
    """The columns that the SQL may read, as nulls, after the source has removed them."""
    allow_empty: bool = False
    """Whether an extract with no rows may replace one that had rows."""
    sql_folder: UserPath = Path("models/standardized")
    """The directory of `<table_name>_standardized.sql`."""
    timeout: Annotated[float, Field(gt=0, le=86_400)] = 600
    """The timeout of one request, in seconds."""

    @field_validator("table_name")
    @classmethod
    def _validate_table_name(cls, name: str) -> str:
        if not (name.isascii() and name.isidentifier() and len(name) <= MAX_TABLE_NAME_LENGTH):
            raise ValueError(f"must be at most {MAX_TABLE_NAME_LENGTH} letters, digits and underscores")
        return name.lower()

    @field_validator("key", "optional_columns")
    @classmethod
    def _normalize_column_names(cls, items: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name.strip().lower() for item in items for name in item.split(","))

    def create_source(self) -> PortalSource:
        """Return the client that fetches the dataset."""
        raise NotImplementedError

    def get_request_params(self) -> object:
        """Return the parameters that select the data, as JSON values. A change in them forces a new extract."""
        raise NotImplementedError

    def get_implied_columns(self, source_columns: Iterable[str]) -> set[str]:
        """Return the derived columns that an extract of `source_columns` omits when they are null."""
        return set()

    @property
    def layers(self) -> TableLayers:
        return TableLayers(self.table_name)

    @property
    def sql_path(self) -> Path:
        return self.sql_folder / f"{self.layers.standardized.name}.sql"

    def get_definition_files(self) -> Iterable[Path]:
        return [self.sql_path]

    def get_definition(self, ledger: Ledger) -> object:
        definition = [self.get_request_params(), self.table_name, self.key, read_sql_if_exists(self.sql_path)]
        options = self.model_dump(include={"optional_columns", "allow_empty"}, exclude_defaults=True)
        return [*definition, options] if options else definition

    def get_table_access(self, ledger: Ledger) -> TableAccess:
        layers, sql = self.layers, read_sql_if_exists(self.sql_path)
        script = self._parse_select(sql, ledger) if sql is not None else None
        return TableAccess(
            script.input_files if script else (),
            [name for name in script.reads if name not in layers.tables] if script else (),
            layers.tables,
            editable_tables=[layers.raw],
            is_complete=False,
            default_check_tables=[layers.staged],
            shared_tables=[CHECK_LOG_TABLE.name],
        )

    def get_result_version(self, context: Context) -> str:
        record = self.warehouse.get_catalog(context.ledger).get_record(self.layers.clean)
        return record.checksum if record else ""

    def load_standardized_script(self, ledger: Ledger, types: SqlTypesByColumn) -> SqlScript:
        """Return the user's SQL, or else the generated SQL, extended with any new columns in `types`."""
        sql = read_sql_if_exists(self.sql_path) or sql_template.generate_sql(self.layers, types)
        return self._parse_select(sql_template.add_new_columns(sql, types), ledger)

    def run(self, context: Context) -> Outcome:
        return OpenDataRefresher(self, context).run()

    def _parse_select(self, sql: str, ledger: Ledger) -> SqlScript:
        try:
            script = self.parse_script(ParameterTemplate(sql, ParameterRenderer({})), ledger)
        except ConfigError as error:
            raise ConfigError(f"{self.sql_path}: {error}") from None
        if len(script.statements) != 1 or not (script.statements[0].is_query or script.is_opaque):
            raise ConfigError(f"{self.sql_path} must contain one SELECT. Delete the file to have it generated again.")
        return script


class OpenDataRefresher:
    """This is one run of an `OpenDataTask`.

    The raw table's ownership record stores the state of the last extract, under these keys:

    - `request`, `updated`: the digest of the request parameters, and the source's update time.
    - `url`, `shortcut`: the dataset's URL and location hint.
    - `names`, `kinds`, `types`: the column names, the types that the portal declares, and the generated SQL's types.
    """

    def __init__(self, task: OpenDataTask, context: Context) -> None:
        self._task, self._context, self._layers = task, context, task.layers
        self._warehouse, self._ledger = task.warehouse, context.ledger
        catalog, versions = self._warehouse.get_catalog(self._ledger), TableVersions(self._warehouse, context)
        raw_record = catalog.get_record(self._layers.raw)
        self._last_state: dict[str, Any] = raw_record.task_state if raw_record else {}
        self._request_digest = compute_digest(task.get_request_params(), bool(task.key))
        # The versions of the other tables and files that the user's SQL reads.
        access = task.get_table_access(self._ledger)
        self._input_versions = [getter and getter() for getter in versions.get_input_tokens(access.reads).values()]
        self._input_versions += [self._ledger.get_file_digest(path) for path in access.input_files if path.is_file()]
        is_intact = not context.clean and all(map(versions.is_intact, self._layers.derived_tables))
        self._clean_record = catalog.get_record(self._layers.clean) if is_intact else None
        row_count = self._clean_record.row_count if self._clean_record else None
        self._outcome = Outcome({"pulled": False, "new_rows": 0, "removed_rows": 0, "row_count": row_count})

    def run(self) -> Outcome:
        """Extract the dataset if it has changed, and rebuild the clean table if it is outdated."""
        try:
            self._extract_if_updated()
        except CarrotError:
            # An edit of the SQL takes effect even while the portal is unavailable.
            if self._last_state:
                with suppress(CarrotError):
                    self._rebuild_if_stale()
            raise
        if not self._outcome.metadata["pulled"]:
            self._rebuild_if_stale()
        return self._outcome

    def _extract_if_updated(self) -> None:
        """Extract the dataset if its update time has changed, and log the check even if that fails."""
        source, metadata = self._task.create_source(), self._outcome.metadata
        state = self._last_state if self._last_state.get("request") == self._request_digest else {}
        dataset, now = source.fetch_info(state.get("shortcut", "")), datetime.now(UTC).replace(tzinfo=None)
        metadata["source_data_updated"] = updated = dataset.data_updated and str(dataset.data_updated)
        has_update = not updated or state.get("updated") != updated
        try:
            if has_update or self._context.clean or not self._task.sql_path.exists():
                self._extract_dataset(source, dataset, now)
        finally:
            with open_transaction(self._warehouse, self._context, [CHECK_LOG_TABLE.name]) as transaction:
                insert_source_check(transaction, self._layers.name, dataset, now, has_update, metadata["pulled"])

    def _extract_dataset(self, source: PortalSource, dataset: PortalDatasetInfo, now: datetime) -> None:
        from carrot.transform.open_data.staged_extract import stage_empty_extract, stage_pages

        scratch_directory = self._ledger.create_subdirectory(self._warehouse.scratch_directory)
        directory = create_private_directory(scratch_directory / f"pull-{self._layers.name}")
        try:
            extract = stage_pages(source.fetch_pages_and_set_types(dataset), directory)
            if not extract.row_count and self._last_state:
                # A response with no rows may omit columns, so those of the last extract are kept.
                extract = stage_empty_extract([*self._last_state["names"], *extract.column_names.values()], directory)
            if not extract.column_names:
                raise CarrotError(f"{dataset.url} has no rows for this query. Check the asset's params.")
            counts = self._load_extract(extract, source, dataset, now)
        finally:
            rmtree(directory, ignore_errors=True)
        duplicate_count = extract.row_count - counts.unchanged - counts.inserted
        self._outcome.metadata.update(
            pulled=True, new_rows=counts.inserted, removed_rows=counts.removed, repeated_rows=duplicate_count
        )
        if not extract.row_count:
            self._outcome.warnings.append(f"{dataset.url} has no rows.")
        for adjective, count in (("duplicate", duplicate_count), ("empty", source.empty_row_count)):
            if count:
                self._outcome.warnings.append(f"{adjective} records skipped: {count:,}.")

    def _load_extract(
        self, extract: StagedExtract, source: PortalSource, dataset: PortalDatasetInfo, now: datetime
    ) -> RawMergeCounts:
        """Merge `extract` into the raw table and build the other tables, in one transaction."""
        with open_transaction(self._warehouse, self._context, self._layers.tables) as transaction:
            transaction.raise_if_unmanaged(self._layers.raw)
            merger = RawMerger(transaction, self._layers, extract)
            counts = merger.merge_rows(dataset.data_updated or now, now, keeps_duplicates=not self._task.key)
            if counts.removed and not extract.row_count and not self._task.allow_empty:
                raise CarrotError(
                    f"{dataset.url} has no rows, but the last extract had {counts.removed:,}. Nothing was changed. "
                    "If the source can be empty, set `allow_empty: true`."
                )
            state: dict[str, Any] = self._infer_columns_and_warn(merger.extracted_rows, source, extract) | {
                "request": self._request_digest,
                "shortcut": dataset.location_hint,
                "url": dataset.url,
                # An empty response may be a transient fault. With no update time, the next run extracts again.
                "updated": self._outcome.metadata["source_data_updated"] if extract.row_count else 0,
            }
            transaction.record_created(self._layers.raw, "", is_derived=False, task_state=state)
            self._run_checks_and_rebuild(merger.extracted_rows, state)
            merger.close()
        return counts

    def _infer_columns_and_warn(
        self, rows: ExtractedRows, source: PortalSource, extract: StagedExtract
    ) -> dict[str, Any]:
        """Return the state's column keys, and warn of changed columns. Types stay fixed while the SQL file exists."""
        old_types = self._last_state.get("types", {}) if self._task.sql_path.exists() else {}
        renames = extract.column_names
        declared_types = {renames[name]: value for name, value in source.column_types.items() if name in renames}
        new_declared_types = {name: value for name, value in declared_types.items() if name not in old_types}
        observed_types = rows.infer_column_types(new_declared_types)
        new_types = {
            name: choose_column_type(name, declared_types.get(name), observed_types.get(name), self._task.key)
            for name in rows.column_names
            if name not in old_types
        }
        present_names = self._task.get_implied_columns(rows.column_names).union(rows.column_names)
        removed_names = [name for name in self._last_state.get("names", ()) if name not in present_names]
        for description, names in (("has new columns", new_types), ("no longer has the columns", removed_names)):
            if names and old_types and extract.row_count:
                self._outcome.warnings.append(f"the source {description}: {', '.join(names)}.")
        return {"types": old_types | new_types, "kinds": declared_types, "names": rows.column_names}

    def _rebuild_if_stale(self) -> None:
        """Rebuild the derived tables from the raw table, if the SQL, the checks or another input has changed."""
        layers, script = self._layers, self._load_or_create_script(self._last_state["types"])
        raw_relation = self._warehouse.get_catalog(self._ledger).get_relation(layers.raw)
        assert raw_relation
        if not self._is_up_to_date(script, self._warehouse.get_or_compute_checksum(layers.raw, raw_relation)):
            with open_transaction(self._warehouse, self._context, layers.tables) as transaction:
                rows = ExtractedRows(transaction, layers.current_rows_sql, self._last_state["names"])
                self._run_checks_and_rebuild(rows, self._last_state)

    def _run_checks_and_rebuild(self, rows: ExtractedRows, state: dict[str, Any]) -> None:
        """Run the checks on `rows`. Unless the derived tables are up to date, then rebuild and check those."""
        task, layers, transaction = self._task, self._layers, rows.transaction
        script = self._load_or_create_script(state["types"])
        select_sql, checks = script.statements[0].sql, task.get_bound_checks(self._ledger)
        self._validate_used_columns(rows, select_sql)
        derived_checks = [
            check
            for check in checks
            if not set(layers.derived_tables).isdisjoint(check.script.reads if check.script else [check.table])
        ]
        warnings = []
        if extract_checks := [check for check in checks if check not in derived_checks]:
            with rows.create_staging_view(layers.staged, rows.infer_column_types(state["kinds"])):
                warnings += run_checks(transaction, extract_checks)
        raw_relation = transaction.catalog.get_relation(layers.raw)
        assert raw_relation
        if not self._is_up_to_date(script, raw_relation.checksum):
            self._validate_generated_casts(rows, select_sql)
            warnings += CleanTableBuilder(transaction, layers, select_sql, task.sql_path, task.key).build_tables()
            warnings += [*run_checks(transaction, derived_checks), *transaction.get_warnings()]
            transaction.record_created(layers.standardized, "", task_state={"select": select_sql})
            definition_digest = self._compute_definition_digest(script, raw_relation.checksum)
            self._outcome.metadata["row_count"] = transaction.record_created(layers.clean, definition_digest)
        self._outcome.warnings += warnings

    def _validate_used_columns(self, rows: ExtractedRows, sql: str) -> None:
        """Raise `CarrotError` if `sql` reads a raw column that the source no longer has."""
        task, raw_table = self._task, self._layers.raw
        raw_columns = [name for name, _ in rows.transaction.database.get_columns(raw_table)]
        allowed_columns = {*rows.column_names, *AUDIT_COLUMNS, *task.optional_columns}
        allowed_columns |= task.get_implied_columns(allowed_columns)
        if not (removed_columns := [name for name in raw_columns if name not in allowed_columns]):
            return
        from carrot.transform.open_data.column_usage import find_used_columns

        used_columns = find_used_columns(sql, self._warehouse.dialect, raw_table, raw_columns)
        if missing_columns := [name for name in removed_columns if name in used_columns]:
            raise CarrotError(
                f"{task.sql_path} reads columns that the source no longer has: {', '.join(missing_columns)}. "
                "Nothing was changed. Remove them from the SQL, or add them to `optional_columns` to read them as null."
            )

    def _validate_generated_casts(self, rows: ExtractedRows, sql: str) -> None:
        """Raise `CarrotError` if a cast generated for an earlier extract would alter a value, such as 1.5 or 007."""
        casts = [
            (name, sql_type)
            for name, sql_type in self._last_state.get("types", {}).items()
            if sql_type and name in rows.column_names and format_cast(name, sql_type).rpartition(" AS ")[0] in sql
        ]
        for (name, sql_type), failure_count in zip(casts, rows.count_cast_failures(casts), strict=True):
            if failure_count:
                raise CarrotError(
                    f"{self._task.sql_path} casts {name} to {sql_type}, but {failure_count:,} of its values in the "
                    "source do not fit that type. Change the cast. Nothing was changed."
                )

    def _load_or_create_script(self, types: SqlTypesByColumn) -> SqlScript:
        if not (path := self._task.sql_path).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, sql_template.generate_sql(self._layers, types).encode())
            self._context.log.info("Generated %s. You can edit it", path)
        return self._task.load_standardized_script(self._ledger, types)

    def _is_up_to_date(self, script: SqlScript, raw_checksum: str) -> bool:
        """Return whether running `script` would reproduce the existing clean table."""
        if not self._clean_record or script.is_opaque or script.is_volatile:
            return False
        return self._clean_record.definition_digest == self._compute_definition_digest(script, raw_checksum)

    def _compute_definition_digest(self, script: SqlScript, raw_checksum: str) -> str:
        parameters = self._task.get_parameters(self._context)
        return compute_digest(script.digest, parameters, self._input_versions, raw_checksum)
