"""The `model` task. It imports the modules that need SQLGlot or Arrow only when it compiles or builds the model."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BeforeValidator, Field, PrivateAttr

from carrot import __version__
from carrot.config.base import UserPath, wrap_single_string
from carrot.config.reader_defaults import READER_VERSION
from carrot.config.reader_options import ReaderOptions
from carrot.engine.context import Context, Outcome
from carrot.engine.globs import expand_to_files
from carrot.engine.ledger import Ledger
from carrot.engine.stored_models import parse_stored, to_stored_fields
from carrot.engine.task import serialize_parameters
from carrot.errors import CarrotError, ConfigError, format_os_error, suggest_name
from carrot.files import compute_digest
from carrot.load.warehouse.task import TableAccess, TableVersions, WarehouseTask
from carrot.load.warehouse.transaction import WarehouseTransaction, open_transaction
from carrot.sql.identifiers import TableName
from carrot.transform.models.plan import ModelPlan
from carrot.transform.tables.file_paths import LocalFile

if TYPE_CHECKING:
    from carrot.transform.models.compiler import ModelCompiler
    from carrot.transform.models.file_loader import ModelFileLoader
    from carrot.transform.models.materializer import ModelTableCounts

LocalFiles = Annotated[tuple[LocalFile, ...], BeforeValidator(wrap_single_string)]


class ModelTask(WarehouseTask, ReaderOptions):
    """This task builds all tables of one domain of a model file, in one transaction."""

    fingerprint_id = "ModelTask"
    is_invalidated_by_parents = False

    registry: UserPath
    """The model file."""
    domain: str | None = None
    """The top-level key to build, if the model file has several."""
    inputs: dict[str, LocalFiles] = Field(default_factory=dict)
    """The input files of each loaded table: a path, a glob or a list of them."""
    zip_table: LocalFile | None = None
    """The file in which `zip_to_state` and `zip_to_city` look up ZIP codes."""
    write_mode: Literal["a", "w"] = "a"
    """`a` keeps the rows of files that were deleted or are no longer in `inputs`. `w` deletes them."""

    _plan: ModelPlan | None = PrivateAttr(None)

    def get_definition_files(self) -> Iterable[Path]:
        return [self.registry]

    def create_compiler(self) -> ModelCompiler:
        """Parse the model file, and return a compiler for the warehouse's dialect."""
        from carrot.transform.models.compiler import ModelCompiler
        from carrot.transform.models.parser import parse_domain

        return ModelCompiler(parse_domain(self.registry, self.domain), self.warehouse.dialect, self.default_schemas)

    def get_plan(self, ledger: Ledger) -> ModelPlan:
        """Return the plan, which is compiled only if `ledger` has none for this model file and carrot version."""
        if not (plan := self._plan):
            try:
                cache_key = compute_digest(__version__, ledger.get_file_digest(self.registry))
            except OSError as error:
                raise ConfigError(f"cannot read the model {format_os_error(error)}. Correct `registry`.") from None
            path = ledger.get_relative_path(self.registry)
            name = f"model {compute_digest((path, self.domain, self.warehouse.dialect, self.default_schemas))}"
            stored = ledger.get_or_compute(
                name, cache_key, lambda: to_stored_fields(self.create_compiler().compile_plan())
            )
            self._plan = plan = parse_stored(ModelPlan, stored)
        return plan

    def get_input_patterns(self, plan: ModelPlan) -> dict[TableName, tuple[Path, ...]]:
        """Return `inputs`, with each key resolved to a table of `plan`."""
        tables = [table.name for table in plan.tables if table.staging and table.staging.input_table == table.name]
        table_by_spelling = {spelling: table for table in tables for spelling in (table.name, str(table))}
        for name in self.inputs:
            if name.lower() not in table_by_spelling:
                raise ConfigError(
                    f"`inputs` names '{name}', which is not a table that the model loads from its own files. "
                    f"{suggest_name(name, (table.name for table in tables))}"
                )
        return {table_by_spelling[name.lower()]: patterns for name, patterns in self.inputs.items()}

    def get_table_access(self, ledger: Ledger) -> TableAccess:
        plan = self.get_plan(ledger)
        if plan.zip_table and not self.zip_table:
            raise ConfigError(
                "the model looks up ZIP codes. Set `zip_table` to GeoNames' postal file, or to a "
                "table with zip, city and a state code."
            )
        files = [pattern for patterns in self.get_input_patterns(plan).values() for pattern in patterns]
        if plan.zip_table and self.zip_table:
            files.append(self.zip_table)
        owned_tables = plan.owned_tables
        reads = list(dict.fromkeys(name for table in plan.tables for name in table.reads if name not in owned_tables))
        return TableAccess(
            files, reads, owned_tables, editable_tables=plan.internal_tables, default_check_tables=plan.public_tables
        )

    def resolve_table_name(self, text: str, is_read: bool = False) -> TableName:
        name, model_tables = super().resolve_table_name(text), self._plan.public_tables if self._plan else []
        matches = (table for table in model_tables if not name.schema and table.name == name.name)
        return next(matches, super().resolve_table_name(text, is_read))

    def get_definition(self, ledger: Ledger) -> object:
        return [
            serialize_parameters(self, exclude={"registry"}),
            [table.digest for table in self.get_plan(ledger).tables],
        ]

    def get_reader_version(self) -> int:
        return READER_VERSION

    def can_append(self, context: Context) -> bool:
        return self.write_mode == "a"

    def inspect_inputs(self, context: Context, stale_paths: Collection[Path]) -> Outcome:
        files = expand_to_files(self.get_table_access(context.ledger).input_files)
        errors = [f"{path} does not exist. Correct it." for path in files if not path.is_file()]
        return Outcome({"files": len(files)}, failures=errors)

    def run(self, context: Context) -> Outcome:
        from carrot.transform.models.materializer import ModelMaterializer

        plan, warnings = self.get_plan(context.ledger), list[str]()
        versions = TableVersions(self.warehouse, context)
        to_rebuild = {name for name in plan.public_tables if context.clean or not versions.is_intact(name)}
        with open_transaction(self.warehouse, context, plan.owned_tables) as transaction:
            for name in plan.owned_tables:
                transaction.raise_if_unmanaged(name)
            loaders = self._create_loaders(transaction, plan, context, warnings)
            to_rebuild |= {name for name, loader in loaders.items() if loader.needs_rebuild}
            changed_tables = self._update_zip_table(transaction, plan, context, warnings)
            materializer = ModelMaterializer(transaction, plan, loaders, changed_tables, to_rebuild, context.is_reload)
            materializer.build_tables()
            table_metadata = {
                name: {"rows": counts.row_count, "left_out": counts.excluded_by_reason}
                for name, counts in materializer.counts_by_table.items()
            }
            outcome = self.check_and_build_outcome(transaction, context, {"tables": table_metadata})
        warnings += [warning for loader in loaders.values() for warning in loader.warnings]
        outcome.warnings += dict.fromkeys(warnings)
        _add_counts_to_outcome(outcome, plan, materializer.counts_by_table)
        return outcome

    def _create_loaders(
        self, transaction: WarehouseTransaction, plan: ModelPlan, context: Context, warnings: list[str]
    ) -> dict[TableName, ModelFileLoader]:
        """Return a loader for each loaded table, with its files selected. Append any `warnings`."""
        from carrot.transform.models.file_loader import ModelFileLoader

        patterns_by_table, loaders = self.get_input_patterns(plan), {}
        for table in plan.tables:
            if not (staging := table.staging):
                continue
            record, staging_record = map(transaction.catalog.get_record, (table.name, staging.staging_table))
            if record and record.task_state.get("is_loaded") and not (staging_record or context.clean):
                raise CarrotError(
                    f"the staging table {staging.staging_table} is missing, and {table.name} may hold rows of "
                    "deleted files. Restore it, or run with --force to load only the current inputs."
                )
            loaders[table.name] = loader = ModelFileLoader(transaction, staging, self, context.ledger)
            patterns = patterns_by_table.get(staging.input_table, ())
            for pattern in patterns:
                if any(map(Path.is_file, expand_to_files([pattern]))):
                    continue
                if not loader.files or self.write_mode == "w":
                    raise CarrotError(f"no file matches {pattern}. Correct `inputs`.")
                warnings.append(f"no file matches {pattern}. {table.name} keeps its existing rows.")
            paths = list(filter(Path.is_file, expand_to_files(patterns)))
            if staging.input_table != table.name and loader.needs_rebuild:
                # A new or edited `hard_linked` child also reads those of its parent's files that left `inputs`.
                paths = loaders[staging.input_table].list_unchanged_paths()
            loader.select_files(paths, keeps_absent=self.write_mode == "a", is_forced=context.clean)
        return loaders

    def _update_zip_table(
        self, transaction: WarehouseTransaction, plan: ModelPlan, context: Context, warnings: list[str]
    ) -> set[TableName]:
        """Reload the ZIP code table if it is outdated, and return the tables whose rows changed: it or none."""
        if not (plan.zip_table and self.zip_table):
            return set()
        file_digest = context.ledger.get_file_digest(self.zip_table)
        definition_digest = compute_digest(READER_VERSION, file_digest, self.encoding)
        record = transaction.catalog.get_record(plan.zip_table)
        if record and record.definition_digest == definition_digest:
            return set()
        from carrot.transform.models.zip_table import load_zip_table

        old_rows_digest = transaction.database.compute_table_digest(plan.zip_table) if record else None
        warnings += load_zip_table(transaction, plan.zip_table, self.zip_table, self.encoding)
        if old_rows_digest and transaction.database.compute_table_digest(plan.zip_table) == old_rows_digest:
            transaction.update_record(plan.zip_table, definition_digest=definition_digest)
            return set()
        transaction.record_created(plan.zip_table, definition_digest, is_tracked=False)
        return {plan.zip_table}


def _add_counts_to_outcome(outcome: Outcome, plan: ModelPlan, counts_by_table: dict[str, ModelTableCounts]) -> None:
    """Add to `outcome` a summary of row counts, and a warning for each table with excluded rows."""
    outcome.tables = [[["Table", "Rows", "Excluded"]]]
    for table in plan.tables:
        counts = counts_by_table[str(table.name)]
        row_count = "" if counts.row_count is None else counts.row_count
        outcome.tables[0].append([str(table.name), row_count, sum(counts.excluded_by_reason.values())])
        if reasons := [f"{count:,} for {reason}" for reason, count in counts.excluded_by_reason.items() if count]:
            audit_hint = f" {table.audit_table} lists those that violate a key." if table.audit_table else ""
            outcome.warnings.append(f"rows excluded from {table.name}: {', '.join(reasons)}.{audit_hint}")
