"""Reads and validates one domain of a model file. A Dorieh key that carrot does not implement is an error.

Errors are collected in the `ConfigReader`, so that one run reports all of them, each with its line.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from carrot.config.base import ConfigReader
from carrot.config.connections import MAX_IDENTIFIER_BYTES
from carrot.config.yaml_loader import KeyPath, YamlFile
from carrot.errors import ConfigError, suggest_name
from carrot.sql.identifiers import TableName
from carrot.transform.models.model import (
    ColumnSource,
    ColumnSourceConfig,
    CreateConfig,
    DomainConfig,
    IndexConfig,
    ModelColumn,
    ModelColumnConfig,
    ModelDomain,
    ModelTable,
    ModelTableConfig,
)

# PostgreSQL's limit.
MAX_COLUMNS = 1600
FILE_SOURCE_TYPES = ("range", "multi_column", "file", "record")
REQUIRED_KEY_BY_SOURCE_TYPE = {
    "column": "column",
    "generated": "code",
    "range": "values",
    "multi_column": "pattern",
    "select": "select",
}
# Captures the prefix, variable, values and suffix of a column name such as `diag[$n=1:25]`.
WILDCARD_PATTERN = re.compile(r"(\w*)\[\$(\w+)=([\w ,:-]+)\](\w*)")


def parse_domain(path: Path, name: str | None) -> ModelDomain:
    """Parse the domain `name` of the model file at `path`. `name` may be None if the file has only one domain."""
    reader = ConfigReader(YamlFile(path, "model"))
    document = reader.parse_mapping(reader.file.content or {}, ())
    domain_names = [key for key, value in document.items() if isinstance(value, dict)]
    if name is None and len(domain_names) == 1:
        name = domain_names[0]
    if name not in domain_names:
        reason = f"has no domain '{name}'" if name else "needs `domain` to be set"
        raise ConfigError(*reader.errors, f"{path} {reason}. {suggest_name(name or '', domain_names)}")
    assert name
    content = dict(document[name])
    schema_by_key = {key: str(content.pop(key)) for key in list(content) if key.startswith("schema.")}
    if config := reader.parse_model(DomainConfig, content, (name,)):
        schema_by_key["schema"] = config.schema_name or str(document.get("schema", ""))
        tables = list(ModelTableParser(reader, schema_by_key).parse_tables(config.tables, (name, "tables"), None))
        reader.errors.extend(_find_duplicate_name_errors(tables))
    if reader.errors or not config:
        raise ConfigError(*reader.errors)
    return ModelDomain(name, schema_by_key["schema"].lower(), config, tables)


class ModelTableParser:
    """This parses a domain's tables. `schema_by_key` holds the domain's `schema` and `schema.NAME` keys."""

    def __init__(self, reader: ConfigReader, schema_by_key: dict[str, str]) -> None:
        self._reader, self._schema_by_key = reader, schema_by_key

    def parse_tables(
        self, content_by_name: dict[str, Any], key_path: KeyPath, parent: ModelTable | None
    ) -> Iterator[ModelTable]:
        """Yield each table of a `tables` or `children` mapping, followed by its descendants."""
        for name, content in content_by_name.items():
            if config := self._reader.parse_model(ModelTableConfig, content, (*key_path, name)):
                yield (table := self._parse_table(name, config, (*key_path, name), parent))
                yield from self.parse_tables(config.children, (*key_path, name, "children"), table)

    def _parse_table(
        self, name: str, config: ModelTableConfig, key_path: KeyPath, parent: ModelTable | None
    ) -> ModelTable:
        create = self._parse_create_config(config.create, (*key_path, "create"))
        group_keys = [*create.group_by, *create.nullable_group_by] if create else []
        table = ModelTable(
            self._parse_table_name(name, "", key_path),
            config,
            _parse_columns(self._reader, config.columns, (*key_path, "columns")),
            self._reader.file.get_location(key_path),
            create,
            [key.lower() for key in group_keys or config.primary_key],
            parent,
            indexes=config.indices | config.indexes,
        )
        if parent:
            self._inherit_key_columns(table, parent, key_path)
        if config.invalid and config.invalid.action == "insert":
            target = config.invalid.target
            table.audit_table = self._parse_table_name(target.table or table.name.name, target.schema_name, key_path)
            if table.audit_table == table.name:
                table.audit_table = self._parse_table_name(f"{table.name.name}_audit", table.name.schema, key_path)
        self._reader.errors.extend(_find_table_errors(table))
        return table

    def _parse_create_config(self, create: CreateConfig | None, key_path: KeyPath) -> CreateConfig | None:
        """Return `create` if it defines a derived table, or None if the table is loaded from files."""
        if not create or not (create.source or create.select or create.type != "table"):
            return None
        if create.exclude or isinstance(create.source, list) or str(create.source).endswith("*"):
            message = "a `from` that combines several tables is not supported. Write the UNION as a `sql` asset."
            self._reader.add_error(key_path, message)
        elif not isinstance(create.source, str):
            self._reader.add_error(key_path, "'from' is missing. Add it.")
        return create

    def _parse_table_name(self, name: str, schema: str, key_path: KeyPath) -> TableName:
        """Qualify `name` with `schema` or else the domain's schema, unless it is already qualified."""
        try:
            full_name = self._expand_variable(name)
            if "." not in full_name:
                schema = self._expand_variable(schema) or self._schema_by_key["schema"]
                full_name = ".".join(filter(None, (schema, full_name)))
            return TableName.parse(full_name.lower())
        except ConfigError as error:
            self._reader.add_error(key_path, str(error))
            return TableName("", name)

    def _expand_variable(self, text: str) -> str:
        """Return the value of a reference such as `$schema.audit`, or any other `text` unchanged."""
        if not text.startswith("$"):
            return text
        if (key := text[1:]) not in self._schema_by_key:
            raise ConfigError(f"the domain has no key '{key}'. {suggest_name(key, self._schema_by_key)}")
        return self._schema_by_key[key]

    def _inherit_key_columns(self, child: ModelTable, parent: ModelTable, key_path: KeyPath) -> None:
        """Append to `child` each column of the primary key of `parent` that it does not declare."""
        if not parent.primary_key:
            self._reader.add_error(key_path, f"the parent table {parent.name} has no `primary_key`. Add one.")
        declared_names = {column.name for column in child.columns}
        for column in parent.columns:
            if column.name in parent.primary_key and column.name not in declared_names:
                if "serial" in column.config.type.lower():
                    message = f"a child table cannot inherit the serial key '{column.name}' of its parent."
                    self._reader.add_error(key_path, f"{message} Use a key that is in the input files.")
                # The parent's `source` applies to the child only if both are loaded from files.
                child.columns.append(replace(column, source=None) if child.create or parent.create else column)


def _find_duplicate_name_errors(tables: list[ModelTable]) -> Iterator[str]:
    seen_names: set[TableName] = set()
    for table in tables:
        for name in filter(None, (table.name, table.audit_table)):
            if name in seen_names:
                yield f"{table.location}: two tables are named {name}. Rename one."
            seen_names.add(name)


def _find_table_errors(table: ModelTable) -> Iterator[str]:
    """Yield a message for each invalid combination of keys in `table`."""
    config, create, location = table.config, table.create, table.location
    source_types = [column.source_type for column in table.columns]
    if not table.columns and not (create and create.select):
        yield f"{location}: the table has no `columns`. List them."
    if config.hard_linked and (create or not table.parent or table.parent.create):
        yield f"{location}: `hard_linked` requires a child and a parent that are both loaded from files. Remove it."
    if config.invalid and (table.relation_type != "table" or not (table.primary_key or table.parent)):
        yield f"{location}: `invalid.records` requires a table with a `primary_key` or a parent."
    if source_types.count("range") > 1 or ("multi_column" in source_types and "range" not in source_types):
        yield f"{location}: `multi_column` needs a column of the type `range`, and a table may have only one of those."
    for column in table.columns:
        if create and (column.source_type in FILE_SOURCE_TYPES or isinstance(column.source, tuple)):
            yield f"{column.location}: this `source` is valid only in a table that is loaded from files."
        elif not create and column.source_type == "select":
            yield f"{column.location}: this `source` needs a `type`. `select` is valid only in a derived table."


def _parse_columns(reader: ConfigReader, items: tuple[Any, ...], key_path: KeyPath) -> list[ModelColumn]:
    column_by_name: dict[str, ModelColumn] = {}
    for index, item in enumerate(items):
        item_path = (*key_path, index)
        keys = [item] if isinstance(item, str) else reader.file.child_keys[item_path]
        if len(keys) != 1 or not isinstance(key := keys[0], str):
            message = "write a column as `- name`, `- name: TYPE`, or `- name:` with its keys indented past the name."
            reader.add_error(item_path, message)
            continue
        content = {} if isinstance(item, str) else item.get(key, {})
        if isinstance(content, str):
            content = {"type": content}
        for name, column_content in _expand_wildcard(key, content):
            column = _parse_column(reader, name, column_content, (*item_path, key))
            if column and column_by_name.setdefault(column.name, column) is not column:
                reader.add_error(item_path, f"the column '{name}' is listed twice. Remove one.")
        if len(column_by_name) > MAX_COLUMNS:
            reader.add_error(item_path, f"a table may have at most {MAX_COLUMNS:,} columns.")
            break
    return list(column_by_name.values())


def _expand_wildcard(name: str, content: Any) -> list[tuple[str, Any]]:
    """Return the name and content of each column that one item of `columns` declares.

    For example, `diag[$n=1:3]` declares `diag1`, `diag2` and `diag3`, and `$n` in its `source` becomes 1, 2 and 3.
    """
    if not (match := WILDCARD_PATTERN.fullmatch(name)) or not isinstance(content, dict):
        return [(name, content)]
    prefix, variable, values_text, suffix = match.groups()
    values = [value.strip() for value in values_text.split(",")]
    if bounds := re.fullmatch(r"(\d{1,9}):(\d{1,9})", values_text):
        # One value over the limit is enough for the caller to report the error.
        values = list(map(str, range(int(bounds[1]), int(bounds[2]) + 1)[: MAX_COLUMNS + 1]))

    def substitute_variable(source: Any, value: str) -> Any:
        if isinstance(source, dict):
            return {key: substitute_variable(item, value) for key, item in source.items()}
        if isinstance(source, list):
            return [substitute_variable(item, value) for item in source]
        return source and source.replace(f"${variable}", value)

    source = content.get("source")
    return [(prefix + value + suffix, content | {"source": substitute_variable(source, value)}) for value in values]


def _parse_column(reader: ConfigReader, name: str, content: Any, key_path: KeyPath) -> ModelColumn | None:
    """Return the parsed column, or None if it is invalid or is disabled by `source: None`."""
    is_identifier = re.fullmatch(r"[^\W\d]\w*", name) and len(name.encode()) <= MAX_IDENTIFIER_BYTES
    if not is_identifier or name.lower().startswith("carrot_"):
        reader.add_error(
            key_path,
            f"'{name}' is not a valid column name. Use letters, digits and underscores, without the prefix "
            "`carrot_`, and set `source` to the column's name in the input file.",
        )
        return None
    config = reader.parse_model(ModelColumnConfig, content, key_path)
    if not config or config.source == "None":
        return None
    source, index = _parse_source(reader, config.source, (*key_path, "source")), config.index
    if isinstance(index, dict | list):
        index = reader.parse_model(IndexConfig, index, (*key_path, "index"))
    elif isinstance(index, str):
        index = {"true": True, "yes": True, "false": False, "no": False}.get(index.lower(), IndexConfig(name=index))
    return ModelColumn(name.lower(), name, config, source, index, reader.file.get_location(key_path))


def _parse_source(reader: ConfigReader, content: Any, key_path: KeyPath) -> ColumnSource:
    if content is None or isinstance(content, str):
        return content
    if isinstance(content, list) and content and all(isinstance(name, str) for name in content):
        return tuple(content)
    if isinstance(content, dict) and str(content.get("type")).lower() == "compute":
        message = "'compute' is not supported, since it would run Python from the model."
        reader.add_error((*key_path, "type"), f"{message} Use `type: generated`, with SQL as its `code`.")
        return None
    if not (source := reader.parse_model(ColumnSourceConfig, content, key_path)):
        return None
    required_key = REQUIRED_KEY_BY_SOURCE_TYPE.get(source.type)
    optional_keys = ("source", "where") if source.type == "select" else ()
    is_incomplete = required_key and not getattr(source, required_key)
    if is_incomplete or source.model_fields_set - {"type", required_key, *optional_keys}:
        expected_key = f"`{required_key}`" if required_key else "no other key"
        reader.add_error(key_path, f"a source of the type '{source.type}' takes {expected_key}.")
    return source
