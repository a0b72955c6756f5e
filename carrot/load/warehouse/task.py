"""The base class of tasks that use a warehouse, and the version tokens that show when their tables have changed."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ConfigDict, Field, PrivateAttr

from carrot.config.checks import CheckConfig
from carrot.engine.context import Context, Outcome
from carrot.engine.globs import expand_to_files
from carrot.engine.ledger import Ledger
from carrot.engine.task import Task, TaskIO, serialize_parameters
from carrot.engine.templating import ParameterRenderer, ParameterTemplate
from carrot.errors import ConfigError
from carrot.files import compute_digest, get_stat_signature
from carrot.load.warehouse.base import Warehouse
from carrot.load.warehouse.checks import BoundCheck, run_checks
from carrot.load.warehouse.transaction import WarehouseTransaction
from carrot.sql.identifiers import TableName
from carrot.sql.script import SqlScript

type VersionTokenGetter = Callable[[], str]
# Stored output signatures are digests of these strings, so a change to one rebuilds existing assets.
UNMANAGED_TOKEN = "another's"
MISSING_TOKEN = "missing"
EDITED_SUFFIX = " edited"


@dataclass(frozen=True)
class TableAccess:
    """The tables and files that a warehouse task reads and writes."""

    input_files: Sequence[Path] = ()
    reads: Sequence[TableName] = ()
    creates: Sequence[TableName] = ()
    modifies: Sequence[TableName] = ()
    # The tables in `creates` that are not rebuilt when their rows are edited.
    editable_tables: Collection[TableName] = ()
    output_files: Sequence[Path] = ()
    # False if the task may read more than this, or its result is volatile.
    is_complete: bool = True
    # The tables that a check with no `table` may apply to. None means `creates` and `modifies`.
    default_check_tables: Sequence[TableName] | None = None
    drops: Sequence[TableName] = ()
    # The tables that several assets write, each its own rows.
    shared_tables: Sequence[TableName] = ()


class WarehouseTask(Task):
    """A task that reads or writes tables. A subclass implements `get_table_access` and `run`."""

    model_config = ConfigDict(arbitrary_types_allowed=True)
    # Whether it implements `Context.merges_partitions`.
    can_merge_partitions: ClassVar[bool] = False

    warehouse: Warehouse = Field(exclude=True)
    # The schema to read a table from, by its name, where the config gives none.
    default_schemas: dict[str, str] = Field(default_factory=dict, exclude=True)
    checks: tuple[CheckConfig, ...] = Field(default=(), exclude=True)

    _table_access: TableAccess | None = PrivateAttr(None)
    _bound_checks: list[BoundCheck] | None = PrivateAttr(None)

    def get_table_access(self, ledger: Ledger) -> TableAccess:
        """Return the tables and files that the task uses, without connecting."""
        raise NotImplementedError

    def get_definition(self, ledger: Ledger) -> object:
        """Return what defines the task's result, as JSON values."""
        return serialize_parameters(self)

    def get_parameters(self, context: Context) -> object:
        checks = [
            (serialize_parameters(bound.check, {"sql", "description"}), bound.script and bound.script.digest)
            for bound in self.get_bound_checks(context.ledger)
        ]
        return [self.get_definition(context.ledger), checks]

    def get_io(self, context: Context) -> TaskIO:
        access, get_label = self._get_cached_access(context.ledger), self.warehouse.get_table_label
        return TaskIO(
            [*access.input_files, *map(get_label, self._list_input_tables(context.ledger))],
            [*access.output_files, *map(get_label, access.creates)],
            list(map(get_label, access.modifies)),
            list(map(get_label, access.drops)),
            derived_outputs=[get_label(name) for name in access.creates if name not in access.editable_tables],
            shared_tables=list(map(get_label, access.shared_tables)),
        )

    def reads(self, context: Context) -> Iterable[Path] | None:
        if not (access := self._get_cached_access(context.ledger)).is_complete:
            return None
        return [path for path in expand_to_files(access.input_files) if path not in access.output_files]

    def get_input_tables(self, context: Context) -> Mapping[str, VersionTokenGetter | None]:
        names = self._list_input_tables(context.ledger)
        return TableVersions(self.warehouse, context).get_input_tokens(names) if names else {}

    def get_output_signature(self, context: Context) -> str:
        access = self._get_cached_access(context.ledger)
        get_token = TableVersions(self.warehouse, context).get_output_token
        created_tokens = [get_token(name, is_derived=name not in access.editable_tables) for name in access.creates]
        modified_tokens = [get_token(name, is_derived=False) for name in (*access.modifies, *access.shared_tables)]
        return compute_digest(created_tokens, modified_tokens, list(map(get_stat_signature, access.output_files)))

    def can_open_database(self, file: Path | None) -> bool:
        return False

    def resolve_table_name(self, text: str, is_read: bool = False) -> TableName:
        """Parse and normalize a table name from the config. `default_schemas` applies only if `is_read`."""
        name = self.warehouse.adapter_class.normalize_name(TableName.parse(text))
        return name._replace(schema=name.schema or self.default_schemas.get(name.name, "")) if is_read else name

    def parse_script(self, template: ParameterTemplate, ledger: Ledger) -> SqlScript:
        """Analyze SQL for this task's warehouse and `default_schemas`."""
        return SqlScript(template, self.warehouse.adapter_class, ledger, self.default_schemas)

    def get_bound_checks(self, ledger: Ledger) -> list[BoundCheck]:
        """Return `checks`, each with its table or query. Raise `ConfigError` if one has neither."""
        if self._bound_checks is None:
            access = self._get_cached_access(ledger)
            self._bound_checks = [self._bind_check(check, access, ledger) for check in self.checks]
        return self._bound_checks

    def check_and_build_outcome(
        self, transaction: WarehouseTransaction, context: Context, metadata: dict[str, Any]
    ) -> Outcome:
        """Run the checks, and return the outcome with all warnings. Call this last in the transaction."""
        warnings = run_checks(transaction, self.get_bound_checks(context.ledger))
        return Outcome(metadata, warnings=warnings + transaction.get_warnings())

    def _get_cached_access(self, ledger: Ledger) -> TableAccess:
        if (access := self._table_access) is None:
            self._table_access = access = self.get_table_access(ledger)
        return access

    def _list_input_tables(self, ledger: Ledger) -> list[TableName]:
        """Return the tables that the task reads, and those that its checks read but it does not write."""
        access, get_label = self._get_cached_access(ledger), self.warehouse.get_table_label
        if not (checks := self.get_bound_checks(ledger)):
            return list(access.reads)
        outputs = (*access.creates, *access.modifies, *access.shared_tables, *(access.default_check_tables or ()))
        output_labels = set(map(get_label, outputs))
        checked_tables = (name for check in checks for name in (check.script.reads if check.script else [check.table]))
        names = dict.fromkeys([*access.reads, *checked_tables])
        return [name for name in names if name and get_label(name) not in output_labels]

    def _bind_check(self, check: CheckConfig, access: TableAccess, ledger: Ledger) -> BoundCheck:
        if check.sql:
            if not isinstance(check.sql, ParameterTemplate):
                raise ConfigError("a check's `sql` must be the text of a query.")
            script = self.parse_script(check.sql, ledger)
            if not all(statement.is_query or script.is_opaque for statement in script.statements):
                raise ConfigError("a check's `sql` must be a query that returns the invalid rows.")
            return BoundCheck(check, None, script)
        if check.table:
            return BoundCheck(check, self.resolve_table_name(check.table, is_read=True), None)
        if (tables := access.default_check_tables) is None:
            tables = [*access.creates, *access.modifies]
        if len(tables) != 1:
            example = f", such as {tables[0]}" if tables else ""
            raise ConfigError(f"the check {check.check_types[0]} must name its `table`{example}.")
        return BoundCheck(check, tables[0], None)


class TableVersions:
    """Computes version tokens of tables and views, which change when their content does."""

    def __init__(self, warehouse: Warehouse, context: Context) -> None:
        self._warehouse, self._ledger = warehouse, context.ledger
        self._catalog = warehouse.get_catalog(context.ledger)
        self._getter_by_view: dict[TableName, VersionTokenGetter | None] = {}

    def get_input_tokens(self, names: Iterable[TableName]) -> dict[str, VersionTokenGetter | None]:
        """Return a lazy token by each table's label, or None for a table that is missing or volatile."""
        return {self._warehouse.get_table_label(name): self._create_token_getter(name) for name in names}

    def get_output_token(self, name: TableName, is_derived: bool) -> str:
        """Return a token that changes when `name` is recreated or dropped, or, if `is_derived`, edited."""
        if not (record := self._catalog.get_record(name)):
            return UNMANAGED_TOKEN if self._catalog.get_relation(name) else MISSING_TOKEN
        is_edited = is_derived and not self.is_intact(name)
        return record.version_token + EDITED_SUFFIX if is_edited else record.version_token

    def is_intact(self, name: TableName) -> bool:
        """Return whether carrot created `name`, and nothing else has changed its rows."""
        record = self._catalog.get_record(name)
        return record is not None and (not record.checksum or record.checksum == self._get_checksum(name))

    def get_external_token(self, name: TableName) -> str:
        """Return the checksum of a table that carrot did not create, and otherwise an empty string."""
        relation = self._catalog.get_relation(name)
        is_external = relation and relation.relation_type == "table" and not self._catalog.get_record(name)
        return self._get_checksum(name) if is_external else ""

    def _get_checksum(self, name: TableName) -> str:
        name = self._catalog.qualify_name(name)
        return self._warehouse.get_or_compute_checksum(name, self._catalog.relations[name.sql])

    def _create_token_getter(self, name: TableName, preferred_schema: str = "") -> VersionTokenGetter | None:
        if not (resolved_name := self._catalog.resolve_name(name, preferred_schema)):
            return None
        relation_type = self._catalog.relations[resolved_name.sql].relation_type
        if relation_type != "view":
            return None if relation_type == "foreign table" else partial(self._compute_table_token, resolved_name)
        if resolved_name not in self._getter_by_view:
            # The first assignment ends the recursion for views that refer to each other.
            self._getter_by_view[resolved_name] = None
            self._getter_by_view[resolved_name] = self._create_view_getter(resolved_name)
        return self._getter_by_view[resolved_name]

    def _compute_table_token(self, name: TableName) -> str:
        # A checksum ignores the order of rows, which a new definition may change.
        record = self._catalog.get_record(name)
        return compute_digest(self._get_checksum(name), record and record.definition_digest)

    def _create_view_getter(self, name: TableName) -> VersionTokenGetter | None:
        """Return a getter that digests the view's definition and all that it reads."""
        definition = self._catalog.relations[name.sql].definition
        try:
            template = ParameterTemplate(definition, ParameterRenderer({}, expands_environment=False))
            script = SqlScript(template, self._warehouse.adapter_class, self._ledger)
        except ConfigError:
            return None
        getters = [self._create_token_getter(table, name.schema) for table in script.reads]
        if script.is_opaque or script.has_volatile_view or None in getters:
            return None

        def compute_view_token() -> str:
            paths = filter(Path.is_file, expand_to_files(script.input_files))
            file_digests = list(map(self._ledger.get_file_digest, paths))
            return compute_digest(definition, [get_token() for get_token in getters if get_token], file_digests)

        return compute_view_token
