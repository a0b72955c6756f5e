"""Executes a `ModelPlan`: builds each outdated table, and validates its constraints.

Constraints are validated by queries, because DuckDB tables declare none, and so that both databases report the same
errors. Each table's ownership record stores its `counts`, and the statements that drop its `constraints` and its
foreign key (`reference`).
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from carrot.errors import CarrotError
from carrot.load.warehouse.base import translate_database_errors
from carrot.load.warehouse.checks import build_duplicate_count_sql
from carrot.load.warehouse.transaction import WarehouseTransaction
from carrot.sql.identifiers import TableName, quote_columns, quote_identifier, quote_literal
from carrot.transform.models.file_loader import ModelFileLoader, build_file_condition
from carrot.transform.models.plan import (
    FILE_COLUMN,
    ROW_COLUMN,
    SERIAL_COLUMN,
    ModelPlan,
    PlannedTable,
    format_violation,
)

VALIDATION_TABLE = "carrot_validated"
REASON_COLUMN, KEY_COUNT_COLUMN, HAS_PARENT_COLUMN = "carrot_reason", "carrot_key_count", "carrot_has_parent"
# A key of `ModelTableCounts.excluded_by_reason`, which is stored and appears in `--json` output.
NULL_GROUP_KEY = "null group key"
FIX_HINT = "Correct those rows. Nothing was changed."
INVALID_RECORDS_HINT = "Correct those rows, or exclude them with `invalid.records`. Nothing was changed."


@dataclass
class ModelTableCounts:
    """These are the numbers of rows in one table, and of rows excluded from it."""

    # None for a view.
    row_count: int | None
    excluded_by_reason: dict[str, int]


@dataclass
class ModelMaterializer:
    """This builds the tables of `plan` in `transaction`. Each loader must have selected its files already."""

    transaction: WarehouseTransaction
    plan: ModelPlan
    loader_by_table: dict[TableName, ModelFileLoader]
    # The tables whose rows change in this run, and those to build from scratch. `build_tables` extends both sets.
    changed_tables: set[TableName]
    tables_to_rebuild: set[TableName]
    # In a reload, the tables outside the model are known to be unchanged.
    is_reload: bool
    counts_by_table: dict[str, ModelTableCounts] = field(default_factory=dict)

    def build_tables(self) -> None:
        """Bring every table up to date, and fill `counts_by_table`."""
        self._propagate_changes()
        self._drop_foreign_keys()
        for table in self.plan.tables:
            with translate_database_errors(f"cannot build {table.name}"):
                self._build_table(table)

    def _propagate_changes(self) -> None:
        owned_tables = set(self.plan.owned_tables)
        for table in self.plan.tables:
            loader, record = self.loader_by_table.get(table.name), self.transaction.catalog.get_record(table.name)
            if (
                not record
                or record.definition_digest != table.digest
                or not self.changed_tables.isdisjoint(table.reads)
                or not (self.is_reload or owned_tables.issuperset(table.reads))
                or (table.on_invalid and table.parent in self.changed_tables)
                or table.audit_table in self.tables_to_rebuild
            ):
                self.tables_to_rebuild.add(table.name)
            if table.name in self.tables_to_rebuild or (loader and loader.has_changed_files):
                self.changed_tables.update(filter(None, (table.name, table.audit_table)))

    def _drop_foreign_keys(self) -> None:
        """Drop each foreign key from or to a changed table. `_build_table` adds it again."""
        for table in self.plan.tables:
            if {table.name, table.parent} & self.changed_tables:
                self._drop_constraints(table, "reference")
        # The foreign key of a child that was removed from the model must not block changes to its parent.
        catalog = self.transaction.catalog
        owned_names = {catalog.qualify_name(name).sql for name in self.plan.owned_tables}
        for name, record in catalog.records.items():
            if record.asset_key == self.transaction.asset_key and name not in owned_names:
                for statement in record.task_state.get("reference", ()):
                    self.transaction.query(statement)

    def _build_table(self, table: PlannedTable) -> None:
        loader, record = self.loader_by_table.get(table.name), self.transaction.catalog.get_record(table.name)
        if table.name not in self.changed_tables and record:
            if loader:
                loader.load_files()
            if table.parent in self.changed_tables:
                self._create_validator(table).validate_all()
                self._add_foreign_key(table)
            self.counts_by_table[str(table.name)] = ModelTableCounts(record.row_count, record.task_state["counts"])
            return
        excluded_counts: dict[str, int] = {}
        if table.relation_type != "table":
            self._build_view(table)
        elif loader and self._can_update_incrementally(table, loader):
            self._update_incrementally(table, loader)
        else:
            excluded_counts = self._rebuild_table(table, loader)
        self._add_foreign_key(table)
        if table.null_key_count_sql:
            excluded_counts[NULL_GROUP_KEY] = int(self.transaction.query(table.null_key_count_sql)[0][0])
        if table.relation_type != "view":
            self.transaction.database.analyze_table(table.name.sql)
        state = {
            "counts": excluded_counts,
            "is_loaded": bool(loader),
            "constraints": [ddl.drop_sql for ddl in table.constraint_ddl],
            "reference": [table.foreign_key_ddl.drop_sql] if table.foreign_key_ddl else [],
        }
        row_count = self.transaction.record_created(table.name, table.digest, task_state=state)
        self.counts_by_table[str(table.name)] = ModelTableCounts(row_count, excluded_counts)

    def _build_view(self, table: PlannedTable) -> None:
        """Create or refresh a view. A materialized view is a table in a database that has none."""
        transaction, record = self.transaction, self.transaction.catalog.get_record(table.name)
        has_materialized_views = transaction.database.has_materialized_views
        if has_materialized_views and record and record.definition_digest == table.digest:
            if table.relation_type != "view":
                transaction.query(f"REFRESH MATERIALIZED VIEW {table.name.sql}")
        elif has_materialized_views or table.relation_type == "view":
            with transaction.replace_relation(table.name):
                transaction.query(f"CREATE {table.relation_type} {table.name.sql} AS {table.select_sql}")
                self._add_constraints(table)
            transaction.refresh_catalog()
        else:
            transaction.create_table(table.name, f"AS {table.select_sql}")
            self._create_validator(table).validate_unique_keys()
        if table.parent:
            self._create_validator(table).validate_all()

    def _can_update_incrementally(self, table: PlannedTable, loader: ModelFileLoader) -> bool:
        # Outdated rows can be found only by their primary key, and `invalid.records` must reconsider all rows.
        can_delete_rows = bool(table.primary_key) or not loader.outdated_file_numbers
        return can_delete_rows and not table.on_invalid and table.name not in self.tables_to_rebuild

    def _update_incrementally(self, table: PlannedTable, loader: ModelFileLoader) -> None:
        """Delete and insert only the rows of the files that changed."""
        rows_sql = f"({table.select_sql}) AS carrot_rows"
        if loader.outdated_file_numbers:
            key = map(quote_identifier, table.primary_key)
            has_same_key = " AND ".join(f"carrot_target.{name} = carrot_rows.{name}" for name in key)
            self.transaction.query(
                f"DELETE FROM {table.name.sql} AS carrot_target USING {rows_sql} "
                f"WHERE {has_same_key} AND {build_file_condition(loader.outdated_file_numbers)}"
            )
        loader.load_files()
        validator = self._create_validator(table)
        validator.validate_all()
        validator.validate_unique_keys()
        if loader.files_to_read:
            columns_sql = quote_columns(column.name for column in table.columns)
            is_new = build_file_condition([file.number for file in loader.files_to_read])
            select_sql = f"SELECT {columns_sql} FROM {rows_sql} WHERE {is_new}"
            self.transaction.query(f"INSERT INTO {table.name.sql} ({columns_sql}) {select_sql}")

    def _rebuild_table(self, table: PlannedTable, loader: ModelFileLoader | None) -> dict[str, int]:
        """Build `table` from scratch, and return the number of excluded rows by reason."""
        self._drop_constraints(table, "constraints")
        if loader:
            loader.load_files()
        validator, excluded_counts = self._create_validator(table), {}
        if table.on_invalid:
            excluded_counts = self._create_from_valid_rows(table, loader)
            validator.validate_row_conditions()
        elif loader:
            # The staged rows are validated first, so that an error can name the file and row.
            validator.validate_all()
            columns_sql = quote_columns([column.name for column in table.columns])
            self._create_table(table, f"SELECT {columns_sql} FROM ({table.select_sql}) AS carrot_rows")
        else:
            self._create_table(table, f"SELECT * FROM ({table.select_sql}) AS carrot_rows")
            validator.validate_all()
        validator.validate_unique_keys()
        self._add_constraints(table)
        return excluded_counts

    def _create_table(self, table: PlannedTable, select_sql: str) -> None:
        if not table.staging:
            self.transaction.create_table(table.name, f"AS {select_sql}")
            return

        def insert_rows(table_sql: str) -> None:
            self.transaction.query(f"INSERT INTO {table_sql} {select_sql}")

        columns = (f"{quote_identifier(name)} {sql_type} {clauses}" for name, sql_type, clauses in table.columns)
        self.transaction.create_table(table.name, f"({', '.join(columns)})", insert_rows)

    def _create_from_valid_rows(self, table: PlannedTable, loader: ModelFileLoader | None) -> dict[str, int]:
        """Create `table` without the rows that violate a key, and return the number of those by reason."""
        query = self.transaction.query
        _, names = self.transaction.database.run_and_measure_query(
            f"SELECT * FROM ({table.select_sql}) AS carrot_rows LIMIT 0"
        )
        bookkeeping_names = [name for name in names if loader and name in (FILE_COLUMN, ROW_COLUMN, SERIAL_COLUMN)]
        names = [name for name in names if name not in bookkeeping_names]
        validation_sql = _build_row_validity_sql(table, order_columns=bookkeeping_names or names)
        query(f"CREATE TEMPORARY TABLE {VALIDATION_TABLE} AS {validation_sql}")
        projections = list(map(quote_identifier, names))
        if "quality" in names and not loader:
            # In a derived table, a column with this name flags the row that was kept from a set of duplicates.
            quality_sql = f"CASE WHEN {KEY_COUNT_COLUMN} > 1 THEN 'DUPLICATE' ELSE quality END AS quality"
            projections[names.index("quality")] = quality_sql
        valid_rows_sql = f"FROM {VALIDATION_TABLE} WHERE {REASON_COLUMN} IS NULL"
        self._create_table(table, f"SELECT {', '.join(projections)} {valid_rows_sql}")
        invalid_rows_sql = f"FROM {VALIDATION_TABLE} WHERE {REASON_COLUMN} IS NOT NULL"
        if table.audit_table:
            columns_sql = f"{quote_columns(names)}, {_build_audit_projections(names, loader)}"
            self.transaction.create_table(table.audit_table, f"AS SELECT {columns_sql} {invalid_rows_sql}")
            self.transaction.record_created(table.audit_table, table.digest)
        counts = query(f"SELECT {REASON_COLUMN}, count(*) {invalid_rows_sql} GROUP BY 1 ORDER BY 1")
        query(f"DROP TABLE {VALIDATION_TABLE}")
        return {reason: int(count) for reason, count in counts}

    def _create_validator(self, table: PlannedTable) -> ConstraintValidator:
        if (loader := self.loader_by_table.get(table.name)) and not table.on_invalid:
            return ConstraintValidator(self.transaction, table, f"({table.select_sql})", loader.get_file_path)
        return ConstraintValidator(self.transaction, table, table.name.sql, None)

    def _add_constraints(self, table: PlannedTable) -> None:
        for ddl in table.constraint_ddl:
            self.transaction.query(ddl.create_sql)

    def _add_foreign_key(self, table: PlannedTable) -> None:
        if table.foreign_key_ddl:
            self.transaction.query(table.foreign_key_ddl.create_sql)

    def _drop_constraints(self, table: PlannedTable, state_key: Literal["constraints", "reference"]) -> None:
        record = self.transaction.catalog.get_record(table.name)
        for statement in record.task_state.get(state_key, ()) if record else ():
            self.transaction.query(statement)


@dataclass(frozen=True)
class ConstraintValidator:
    """Each method raises `CarrotError` if the rows of `source_sql` violate a constraint of `table`."""

    transaction: WarehouseTransaction
    table: PlannedTable
    # A table name or a parenthesized query.
    source_sql: str
    # Set if the rows have `FILE_COLUMN` and `ROW_COLUMN`. An error then gives the location of an invalid row.
    get_file_path: Callable[[int], str] | None

    @property
    def _rows_sql(self) -> str:
        return f"{self.source_sql} AS carrot_rows"

    def validate_all(self) -> None:
        """Validate the row conditions, the primary key and the foreign key, but not the unique keys."""
        self.validate_row_conditions()
        if key := self.table.primary_key:
            violation = f"have a null in the primary key {', '.join(key)}"
            self._raise_if_any(self._rows_sql, _build_any_null_sql(key), violation, INVALID_RECORDS_HINT)
            self._validate_uniqueness(key, INVALID_RECORDS_HINT)
        if parent := self.table.parent:
            is_orphan = f"{HAS_PARENT_COLUMN} IS NULL AND NOT ({_build_any_null_sql(self.table.foreign_key)})"
            rows_sql = self._rows_sql + _build_parent_join_sql(self.table)
            self._raise_if_any(rows_sql, is_orphan, f"have no row in {parent}", INVALID_RECORDS_HINT)

    def validate_row_conditions(self) -> None:
        """Validate the CHECK and NOT NULL clauses."""
        for condition, label in self.table.row_conditions:
            self._raise_if_any(self._rows_sql, f"NOT ({condition})", format_violation(label), FIX_HINT)

    def validate_unique_keys(self) -> None:
        """Validate the unique indexes and UNIQUE clauses."""
        for key in self.table.unique_keys:
            self._validate_uniqueness(key, FIX_HINT)

    def _validate_uniqueness(self, key: list[str], hint: str) -> None:
        rows_sql, key_sql = self._rows_sql, quote_columns(key)
        if count := self.transaction.query(build_duplicate_count_sql(rows_sql, list(map(quote_identifier, key))))[0][0]:
            first_key_sql = (
                f"SELECT {key_sql} FROM {rows_sql} GROUP BY {key_sql} "
                f"HAVING count(*) > 1 ORDER BY min({ROW_COLUMN}) LIMIT 1"
            )
            examples = self._format_examples(f"{rows_sql} JOIN ({first_key_sql}) AS carrot_first USING ({key_sql})", 2)
            raise CarrotError(f"{self.table.name}: {count:,} rows duplicate the key {', '.join(key)}{examples}. {hint}")

    def _raise_if_any(self, rows_sql: str, condition: str, violation: str, hint: str) -> None:
        from_sql = f"{rows_sql} WHERE {condition}"
        if count := self.transaction.query(f"SELECT count(*) FROM {from_sql}")[0][0]:
            example = self._format_examples(from_sql, limit=1)
            raise CarrotError(f"{self.table.name}: {count:,} rows {violation}{example}. {hint}")

    def _format_examples(self, from_sql: str, limit: int) -> str:
        if not self.get_file_path:
            return ""
        rows = self.transaction.query(f"SELECT {FILE_COLUMN}, {ROW_COLUMN} FROM {from_sql} ORDER BY 1, 2 LIMIT {limit}")
        return ", as in " + " and ".join(f"{self.get_file_path(file_number)}, row {row}" for file_number, row in rows)


def _build_row_validity_sql(table: PlannedTable, order_columns: list[str]) -> str:
    """Return the query of `table` with two more columns: why a row is invalid, and how many rows have its key.

    Of rows with the same key, the first by `order_columns` is valid.
    """
    cases, key_count_sql = [], "1"
    if table.primary_key:
        cases.append(f"WHEN {_build_any_null_sql(table.primary_key)} THEN 'PRIMARY KEY'")
    if table.parent:
        cases.append(f"WHEN {HAS_PARENT_COLUMN} IS NULL THEN 'FOREIGN KEY'")
    if table.primary_key:
        key = [*table.primary_key, HAS_PARENT_COLUMN] if table.parent else table.primary_key
        window = f"PARTITION BY {quote_columns(key)}"
        cases.append(f"WHEN row_number() OVER ({window} ORDER BY {quote_columns(order_columns)}) > 1 THEN 'DUPLICATE'")
        key_count_sql = f"count(*) OVER ({window})"
    return (
        f"SELECT carrot_rows.*, CASE {' '.join(cases)} END AS {REASON_COLUMN}, {key_count_sql} AS {KEY_COUNT_COLUMN} "
        f"FROM ({table.select_sql}) AS carrot_rows{_build_parent_join_sql(table)}"
    )


def _build_any_null_sql(columns: list[str]) -> str:
    return " OR ".join(f"{quote_identifier(name)} IS NULL" for name in columns)


def _build_parent_join_sql(table: PlannedTable) -> str:
    """Return a join that adds `HAS_PARENT_COLUMN`, which is null for a row with no parent row."""
    if not table.parent:
        return ""
    alias_by_column = {quote_identifier(name): f"carrot_key_{index}" for index, name in enumerate(table.foreign_key)}
    projections = ", ".join(f"{column} AS {alias}" for column, alias in alias_by_column.items())
    condition = " AND ".join(f"{column} = {alias}" for column, alias in alias_by_column.items())
    parent_keys_sql = f"SELECT DISTINCT {projections}, true AS {HAS_PARENT_COLUMN} FROM {table.parent.sql}"
    return f" LEFT JOIN ({parent_keys_sql}) AS carrot_parent ON {condition}"


def _build_audit_projections(table_columns: list[str], loader: ModelFileLoader | None) -> str:
    """Return the SQL of the columns that an audit table adds. One whose name is taken gets the prefix `audit_`."""
    sql_by_name = {"reason": f"CAST({REASON_COLUMN} AS varchar(16))"}
    if loader:
        cases = " ".join(f"WHEN {file.number} THEN {quote_literal(file.path)}" for file in loader.files)
        sql_by_name |= {"source_file": f"CASE {FILE_COLUMN} WHEN 0 THEN '' {cases} END", "source_row": ROW_COLUMN}
    sql_by_name["recorded_at"] = "CAST(now() AS timestamp)"
    return ", ".join(f"{sql} AS {'audit_' if name in table_columns else ''}{name}" for name, sql in sql_by_name.items())
