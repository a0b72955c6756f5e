"""Traces each column that SQL writes to the columns that it reads, with SQLGlot."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from sqlglot import Dialect, exp
from sqlglot.errors import SqlglotError
from sqlglot.lineage import Node, lineage
from sqlglot.optimizer.normalize_identifiers import normalize_identifiers

from carrot.engine.ledger import Ledger
from carrot.engine.templating import ParameterRenderer, ParameterTemplate
from carrot.sql.analyzer import is_cte, parse_statement
from carrot.sql.identifiers import TableName
from carrot.sql.script import SqlScript
from carrot.transform.open_data.task import OpenDataTask
from carrot.web.data_dictionary import DataDictionary, DerivationType, TableEntry, WarehouseNamespace

type TableLookup = Callable[[exp.Table], TableEntry | None]


def add_query_lineage(
    query: exp.Query,
    target: TableEntry,
    column_names: Sequence[str],
    dialect: str,
    find_source: TableLookup,
    dictionary: DataDictionary,
) -> None:
    """Record the sources of each column that `query` writes to `target`.

    If SQLGlot cannot trace the query, only the dependencies between tables are recorded.

    Args:
        column_names: The target's names for the query's columns, by position. If empty, the query's names are used.
        dialect: The dialect in which expressions are displayed.
        find_source: Returns the entry for a table reference in `query`, or None if it has none.
    """
    if isinstance(query, exp.Union) and query.args.get("by_name"):
        for operand in (query.left.unnest().copy(), query.right.unnest().copy()):
            operand.set("with_", operand.args.get("with_") or query.args.get("with_"))
            assert isinstance(operand, exp.Query)
            add_query_lineage(operand, target, [], dialect, find_source, dictionary)
        return
    # DuckDB's rules make all names case-insensitive, whatever the query's dialect.
    query = normalize_identifiers(query.copy(), dialect="duckdb")
    sources = _replace_table_references(query, find_source)
    for source in sources.values():
        target.add_dependency(source)
    if isinstance(query, exp.Select) and len(column_names) == len(query.selects) and not query.is_star:
        _assign_unique_aliases(query)
    complete_sources = {name: source for name, source in sources.items() if dictionary.has_all_columns(source)}
    incomplete_sources = [source for name, source in sources.items() if name not in complete_sources]
    schema = {name: dict.fromkeys(source.columns, "unknown") for name, source in complete_sources.items()}
    try:
        root_by_column = lineage(None, query, schema, dialect="duckdb", allow_partial_qualification=True)
    except SqlglotError, RecursionError:
        return
    assert isinstance(root_by_column, dict)
    for index, (name, root) in enumerate(root_by_column.items()):
        leaves = _find_source_columns(root, sources, incomplete_sources)
        if name == "*":
            for source, _ in leaves:
                dictionary.inherit_columns(target, source)
        else:
            keys = [dictionary.get_or_add_key(source, name if leaf == "*" else leaf) for source, leaf in leaves]
            column = dictionary.get_or_add_column(target, column_names[index] if index < len(column_names) else name)
            column.add_sources(keys, *_classify_derivation(root, dialect))


def _replace_table_references(query: exp.Query, find_source: TableLookup) -> dict[str, TableEntry]:
    """Replace each table or file in `query` with a plain placeholder name. Return their entries by that name."""
    sources: dict[str, TableEntry] = {}
    for table in list(query.find_all(exp.Table)):
        if not is_cte(table) and (source := find_source(table)):
            placeholder = f"carrot_{len(sources)}"
            sources[placeholder] = source
            table.replace(exp.table_(placeholder, alias=table.alias_or_name or placeholder))
    return sources


def _assign_unique_aliases(query: exp.Select) -> None:
    """Alias each projection that has no name or a duplicate name, because SQLGlot returns lineage by name."""
    seen_names = set()
    for index, projection in enumerate(list(query.selects)):
        if projection.output_name in seen_names or not projection.output_name:
            projection.replace(projection.unalias().copy().as_(f"carrot_{index}"))
        seen_names.add(projection.output_name)


def _find_source_columns(
    root: Node, sources: dict[str, TableEntry], incomplete_sources: list[TableEntry]
) -> list[tuple[TableEntry, str]]:
    """Return the table and the column name, which may be "*", of each leaf of the lineage tree `root`."""
    leaves = [
        (sources[node.expression.name], "*" if "*" in node.name else exp.to_column(node.name).name)
        for node in root.walk()
        if isinstance(node.expression, exp.Table) and node.expression.name in sources
    ]
    # A column that SQLGlot found in no schema must belong to the only source whose schema is incomplete.
    if len(incomplete_sources) == 1:
        unresolved_nodes = (node for node in root.walk() if isinstance(node.expression, exp.Placeholder))
        leaves += [(incomplete_sources[0], exp.to_column(node.name).name) for node in unresolved_nodes]
    return leaves


def _classify_derivation(root: Node, dialect: str) -> tuple[DerivationType, str]:
    """Return how the column of `root` is derived, and its outermost expression without table qualifiers."""
    steps = [node.expression.unalias() for node in root.walk()]
    steps = [step for step in steps if not isinstance(step, exp.Column | exp.Table | exp.Star | exp.Placeholder)]
    if not steps:
        return "copied", ""
    is_aggregated = any(not call.find_ancestor(exp.Window) for step in steps for call in step.find_all(exp.AggFunc))
    expression = steps[0].transform(lambda node: exp.Column(this=node.this) if isinstance(node, exp.Column) else node)
    return "aggregated" if is_aggregated else "transformed", expression.sql(dialect, comments=False)


class StatementWrite(NamedTuple):
    """A statement writes the result of `query`, if it has one, to `target`."""

    target: TableEntry
    query: exp.Expr | None
    # The columns of `target` that the query fills, by position. If empty, columns are matched by name.
    column_names: Sequence[str] = ()


class ScriptLineage:
    """This derives the lineage of a SQL script, statement by statement, through any temporary tables."""

    def __init__(self, script: SqlScript, namespace: WarehouseNamespace, asset_key: str) -> None:
        self._script, self._namespace, self._asset_key = script, namespace, asset_key
        self._dictionary, self._dialect = namespace.dictionary, namespace.warehouse.dialect
        self._persistent_names = {namespace.get_or_add_table(name).name for name in (*script.creates, *script.modifies)}
        # The tables that no longer exist when the script ends.
        self._temporary_tables: dict[TableName, TableEntry] = {}

    def add_to_dictionary(self) -> None:
        """Add each table or file that the script writes. Statements that SQLGlot cannot parse are skipped."""
        for statement in self._script.statements:
            tree = parse_statement(statement.sql, Dialect.get_or_raise(self._dialect))
            # A statement that replaces a temporary table reads its previous version.
            find_source = partial(self._get_or_add_source, dict(self._temporary_tables))
            if tree is None or not (write := self._add_statement_target(tree)):
                continue
            target, query, column_names = write
            if statement.relation_type and target.name in self._persistent_names:
                target.entry_type = statement.relation_type
            target.sql_statements.append(statement.sql)
            if isinstance(query, exp.Query) and not query.find(exp.Pivot):
                add_query_lineage(query, target, column_names, self._dialect, find_source, self._dictionary)
            elif query:
                for source in filter(None, map(find_source, query.find_all(exp.Table))):
                    target.add_dependency(source)

    def _add_statement_target(self, tree: exp.Expr) -> StatementWrite | None:
        """Add the target of the statement `tree`, and express what it writes as a query. None if it writes nothing."""
        match tree:
            case exp.Create(kind="TABLE" | "VIEW") | exp.Insert():
                return self._add_create_or_insert_target(tree)
            case exp.Update():
                assignments = [node for node in tree.expressions if isinstance(node, exp.EQ)]
                query = exp.select(*(node.right.as_(node.left.name) for node in assignments)).from_(tree.this.copy())
                if from_clause := tree.args.get("from_"):
                    query = query.join(from_clause.this.copy(), join_type="cross")
                return StatementWrite(self._get_or_add_target(tree.this), query)
            case exp.Copy() if tree.args.get("files"):
                file = self._dictionary.get_or_add_file(tree.args["files"][0].name)
                # `kind` is true for COPY FROM, and false for COPY TO.
                if tree.args.get("kind"):
                    target = self._get_or_add_target(tree.this.find(exp.Table))
                    self._dictionary.inherit_columns(target, file)
                    return StatementWrite(target, None)
                is_table = isinstance(tree.this, exp.Table)
                return StatementWrite(file, exp.select("*").from_(tree.this) if is_table else tree.this.unnest())
            case exp.Alter() if rename := tree.find(exp.AlterRename):
                return StatementWrite(self._get_or_add_target(rename.this), exp.select("*").from_(tree.this))
            case exp.Merge():
                # A `Paren` is not a query, so only dependencies between tables are recorded.
                return StatementWrite(self._get_or_add_target(tree.this), exp.Paren(this=tree.args["using"]))
            case exp.Select() if into_clause := tree.args.pop("into", None):
                return StatementWrite(self._get_or_add_target(into_clause.this), tree)
        return None

    def _add_create_or_insert_target(self, tree: exp.Create | exp.Insert) -> StatementWrite:
        query = tree.args.get("expression")
        target = self._get_or_add_target(tree.this.find(exp.Table), bool(tree.args.get("replace")))
        column_list = tree.this.expressions if isinstance(tree.this, exp.Schema) else []
        column_names = [node.name for node in column_list if isinstance(node, exp.Identifier | exp.ColumnDef)]
        for name in column_names:
            self._dictionary.get_or_add_column(target, name)
        if query and (ctes := tree.args.get("with_")):
            query.set("with_", ctes)
        is_positional = isinstance(tree, exp.Insert) and not tree.args.get("by_name")
        if isinstance(tree, exp.Create) and isinstance(query, exp.Select):
            is_positional = len(query.selects) == len(target.columns) and not query.is_star
        return StatementWrite(target, query, column_names or (list(target.columns) if is_positional else []))

    def _get_or_add_target(self, node: exp.Table, is_replaced: bool = False) -> TableEntry:
        """Return the entry of a table that is written. Each version of a temporary table has its own entry."""
        name = TableName(node.db.lower(), node.name.lower())
        if (entry_name := self._namespace.get_entry_name(name)) in self._persistent_names:
            return self._dictionary.get_or_add_table(entry_name)
        if is_replaced or name not in self._temporary_tables:
            entry_name += f" (within {self._asset_key})"
            while entry_name in self._dictionary.tables:
                entry_name += " again"
            self._temporary_tables[name] = self._dictionary.get_or_add_table(entry_name, "temporary table")
            self._temporary_tables[name].asset_keys = [self._asset_key]
        return self._temporary_tables[name]

    def _get_or_add_source(self, temporary_tables: dict[TableName, TableEntry], node: exp.Table) -> TableEntry | None:
        """Return the entry of a table or file that is read, or None for a table function that reads no input file."""
        input_files = self._script.input_files
        if isinstance(node.this, exp.Func):
            strings = (literal.name for literal in node.this.find_all(exp.Literal) if literal.is_string)
            return next((self._dictionary.get_or_add_file(text) for text in strings if Path(text) in input_files), None)
        if Path(node.name) in input_files:
            return self._dictionary.get_or_add_file(node.name)
        name = TableName(node.db.lower(), node.name.lower())
        return temporary_tables.get(name) or self._namespace.get_or_add_table(name)


def add_open_data_lineage(task: OpenDataTask, namespace: WarehouseNamespace, ledger: Ledger, asset_key: str) -> None:
    """Add the task's raw, standardized and clean layers. Their columns are known only once the raw table exists."""
    layers, warehouse = task.layers, task.warehouse
    raw, standardized = namespace.get_or_add_table(layers.raw), namespace.get_or_add_table(layers.standardized, "view")
    standardized.add_dependency(raw)
    if raw.columns and (record := warehouse.get_catalog(ledger).get_record(layers.raw)):
        raw.reference = record.task_state["url"]
        select_sql = task.load_standardized_script(ledger, record.task_state["types"]).statements[0].sql
        view_sql = ParameterTemplate(f"CREATE VIEW {layers.standardized} AS {select_sql}", ParameterRenderer({}))
        ScriptLineage(SqlScript(view_sql, warehouse.adapter_class, ledger), namespace, asset_key).add_to_dictionary()
    namespace.dictionary.inherit_columns(namespace.get_or_add_table(layers.clean), standardized)
