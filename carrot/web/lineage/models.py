"""The tables of a `model` task and the lineage of their columns, from the model's definition and compiled plan."""

from sqlglot import exp

from carrot.sql.identifiers import TableName
from carrot.transform.models.expressions import MODEL_DIALECT, parse_column_definition
from carrot.transform.models.model import ModelTable
from carrot.transform.models.plan import StagingPlan
from carrot.transform.models.query_builder import find_zip_calls
from carrot.transform.models.task import ModelTask
from carrot.web.data_dictionary import DataDictionary, TableEntry, WarehouseNamespace
from carrot.web.lineage.sql import add_query_lineage


def add_model_lineage(task: ModelTask, namespace: WarehouseNamespace) -> None:
    """Add each table of the model, whether it is loaded from files or derived by a query, and its audit table."""
    compiler, dictionary = task.create_compiler(), namespace.dictionary
    plan = compiler.compile_plan()
    definitions = {definition.name: definition for definition in compiler.domain.tables}
    input_patterns = task.get_input_patterns(plan)

    def get_or_add_source(node: exp.Table) -> TableEntry:
        return namespace.get_or_add_table(TableName(node.db, node.name))

    for table_plan in plan.tables:
        definition, query = definitions[table_plan.name], compiler.query_by_table[table_plan.name]
        table = namespace.get_or_add_table(table_plan.name, table_plan.relation_type)
        _apply_definition(table, definition, dictionary)
        if staging := table_plan.staging:
            files = list(map(dictionary.get_or_add_file, input_patterns.get(staging.input_table, ())))
            _add_input_lineage(table, staging, files, dictionary)
            _add_generated_columns(table, definition, dictionary)
        else:
            table.sql_statements.append(query.sql(MODEL_DIALECT, pretty=True))
            add_query_lineage(query, table, [], MODEL_DIALECT, get_or_add_source, dictionary)
        if task.zip_table:
            _add_zip_lookups(table, query, str(task.zip_table), dictionary)
        for name, sql_type in compiler.column_types_by_table.get(table_plan.name, {}).items():
            column = dictionary.get_or_add_column(table, name)
            column.data_type = column.data_type or ("" if sql_type.is_type("unknown") else sql_type.sql(MODEL_DIALECT))
        if table_plan.parent:
            table.add_dependency(namespace.get_or_add_table(table_plan.parent))
        if table_plan.audit_table:
            _add_audit_lineage(namespace.get_or_add_table(table_plan.audit_table), table, dictionary)


def _apply_definition(table: TableEntry, definition: ModelTable, dictionary: DataDictionary) -> None:
    """Copy the descriptions, types and primary key that the model declares to `table`."""
    table.description, table.reference = definition.config.description, definition.config.reference
    table.primary_key = definition.primary_key
    for model_column in definition.columns:
        column, config = dictionary.get_or_add_column(table, model_column.name), model_column.config
        column.name, column.data_type = model_column.original_name, column.data_type or config.type.upper()
        column.description, column.reference = config.description, config.reference
        if definition.create and isinstance(model_column.source, str):
            column.expression = model_column.source.strip()


def _add_input_lineage(
    table: TableEntry, plan: StagingPlan, files: list[TableEntry], dictionary: DataDictionary
) -> None:
    """Link each loaded column of `table` to its columns in the input `files`."""
    for file in files:
        table.add_dependency(file)
    for column in plan.columns:
        # An integer is a position in a file that has no header.
        names = [source if isinstance(source, str) else f"column {source + 1}" for source in column.sources]
        if column.role == "read" and len(names) > 1:
            # The names are alternatives. Use the first that a file is known to have, or else show them all.
            existing_names = [name for name in names if any(name.lower() in file.columns for file in files)]
            names = existing_names[:1] or [" or ".join(names)]
        sources = [dictionary.get_or_add_key(file, name) for file in files for name in names]
        if column.role == "read":
            dictionary.get_or_add_column(table, column.name).add_sources(sources)
        else:
            dictionary.get_or_add_column(table, column.name).add_sources(sources, "transformed", column.role)


def _add_generated_columns(table: TableEntry, definition: ModelTable, dictionary: DataDictionary) -> None:
    """Link each `GENERATED` column to the other columns of `table` that its expression uses."""
    for model_column in definition.columns:
        if expression := parse_column_definition(model_column).generated_expression:
            sources = [dictionary.get_or_add_key(table, node.name) for node in expression.find_all(exp.Column)]
            column = dictionary.get_or_add_column(table, model_column.name)
            column.add_sources(sources, "transformed", expression.sql(MODEL_DIALECT))


def _add_zip_lookups(table: TableEntry, query: exp.Query, zip_table_path: str, dictionary: DataDictionary) -> None:
    """Link each column that calls a function `zip_to_<name>` to the column `<name>` of the ZIP code file."""
    for projection in query.selects:
        for call in find_zip_calls(projection):
            zip_file = dictionary.get_or_add_file(zip_table_path)
            table.add_dependency(zip_file)
            source = dictionary.get_or_add_key(zip_file, call.name.lower().removeprefix("zip_to_"))
            dictionary.get_or_add_column(table, projection.alias_or_name).add_sources([source], "transformed")


def _add_audit_lineage(audit_table: TableEntry, table: TableEntry, dictionary: DataDictionary) -> None:
    """Give `audit_table`, which holds the invalid rows of `table`, the same lineage as `table`."""
    audit_table.description = f"The rows that {table.name} sets aside, and why."
    audit_table.dependencies = table.dependencies
    for column in table.columns.values():
        audit_column = dictionary.get_or_add_column(audit_table, column.name)
        audit_column.add_sources(column.sources, column.derivation, column.expression)
