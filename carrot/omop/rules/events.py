"""Translates an `events` block, whose field names are neutral, to a block for each table that it can route to."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from carrot.errors import suggest_name
from carrot.extract.readers.header import normalize_name
from carrot.omop.cdm import MAIN_CONCEPT_FIELDS, ROUTED_TABLES, CdmTable
from carrot.omop.rules.code_lookups import add_listed_values
from carrot.omop.rules.field_overrides import FIELD_KEYS, ErrorCollector, parse_overrides
from carrot.omop.rules.json_validation import RuleError, parse_name
from carrot.omop.rules.model import RESULT_FIELD, CodeLookup, CodeSystem, ColumnExpression, FieldOverrides, LookupRole

DEFAULT_TABLE_KEY, DEFAULT_TABLE = "default_table", "observation"
CONCEPT_FIELD, VALUE_FIELD, TEXT_FIELD = "concept_id", "value_source_value", "value_as_string"


def parse_events(
    tables: dict[str, CdmTable], block: dict[str, Any], collect_errors: ErrorCollector
) -> dict[str, FieldOverrides]:
    """Return the overrides of each routed table. An invalid entry is reported to `collect_errors` and omitted."""
    default_table = DEFAULT_TABLE
    with collect_errors():
        default_table = _parse_default_table(block)
    field_names = {name: get_field_names(tables[name]) for name in ROUTED_TABLES}
    _report_unknown_fields(block, {name for names in field_names.values() for name in names}, collect_errors)
    _report_constant_concept(block, collect_errors)
    overrides_by_table, columns = {}, _list_source_columns(block)
    value_column = columns.get(VALUE_FIELD) if VALUE_FIELD in _get_entries(block, "field_mappings") else None
    for name, names in field_names.items():
        collect_table_errors = partial(_collect_with_neutral_names, collect_errors, names)
        overrides = parse_overrides(tables[name], block, collect_table_errors, names.get)
        with collect_errors():
            _route_main_lookup(tables[name], overrides, default_table)
        _split_mixed_value(tables[name], overrides, value_column)
        # A value that one field holds is not lost, even if the table lacks another field for it.
        stored_columns = [columns[field] for field in columns if field in names]
        stored_columns += [expression.column for expression in overrides.copies.values()]
        stored_keys = set(map(normalize_name, stored_columns))
        overrides.unstored_columns = {
            field: column for field, column in columns.items() if normalize_name(column) not in stored_keys
        }
        overrides_by_table[name] = overrides
    _check_required_fields(block)
    return overrides_by_table


@contextmanager
def _collect_with_neutral_names(
    collect_errors: ErrorCollector, field_names: dict[str, str], *path: str
) -> Iterator[None]:
    """Apply `collect_errors`. The message names the field at `path` as the block does, and not as one table does."""
    with collect_errors(*path):
        try:
            yield
        except RuleError as error:
            name = path[-1]
            raise RuleError(error.message.replace(field_names.get(name, name), name), *error.path) from None


def _parse_default_table(block: dict[str, Any]) -> str:
    name = parse_name(block.get(DEFAULT_TABLE_KEY, DEFAULT_TABLE), DEFAULT_TABLE_KEY)
    if name not in ROUTED_TABLES:
        hint = f"Give {name} its own block." if name in MAIN_CONCEPT_FIELDS else suggest_name(name, ROUTED_TABLES)
        raise RuleError(f"events cannot go to '{name}'. {hint}", DEFAULT_TABLE_KEY)
    return name


def get_field_names(table: CdmTable) -> dict[str, str]:
    """Return the field of `table` for each name that `events` accepts for it."""
    stem = str(table.main_concept_field).removesuffix("_concept_id")
    names = {name: f"{stem}_{name}" for name in (CONCEPT_FIELD, "source_value", "source_concept_id", "type_concept_id")}
    for prefix, date_field in (("start", table.start_date_field), ("end", table.end_date_field)):
        names |= {f"{prefix}_date": str(date_field), f"{prefix}_datetime": f"{date_field}time"}
    reserved_fields = (table.primary_key, table.main_concept_field)
    cdm_names = {name: name for name in table.fields if name not in reserved_fields}
    return cdm_names | {name: field for name, field in names.items() if field in table.fields}


def _get_entries(block: dict[str, Any], key: str) -> dict[str, Any]:
    """Return the entries under `key`. `parse_overrides` reports it if that is not a mapping."""
    return dict(block[key]) if type(block.get(key)) is tuple else {}


def _report_unknown_fields(block: dict[str, Any], valid_names: set[str], collect_errors: ErrorCollector) -> None:
    for key in FIELD_KEYS:
        for name in _get_entries(block, key):
            with collect_errors(key, name):
                if any(name == MAIN_CONCEPT_FIELDS[table_name] for table_name in ROUTED_TABLES):
                    raise RuleError(f"`events` calls the main concept of every table `{CONCEPT_FIELD}`. Rename it.")
                if name not in valid_names:
                    raise RuleError(f"`events` has no field '{name}'. {suggest_name(name, sorted(valid_names))}")


def _report_constant_concept(block: dict[str, Any], collect_errors: ErrorCollector) -> None:
    with collect_errors("constant_mappings", CONCEPT_FIELD):
        if CONCEPT_FIELD in _get_entries(block, "constant_mappings"):
            raise RuleError("a row's code gives its concept. For a fixed concept, use the block of its table.")


def _check_required_fields(block: dict[str, Any]) -> None:
    if not any(CONCEPT_FIELD in _get_entries(block, key) for key in ("lookups", "value_mappings")):
        raise RuleError(f"the domain of a concept picks each record's table. Add `{CONCEPT_FIELD}` under `lookups`.")
    if not {"start_date", "start_datetime"} & _get_entries(block, "field_mappings").keys():
        raise RuleError("every event needs a date. Add `start_datetime` or `start_date` under `field_mappings`.")


def _route_main_lookup(table: CdmTable, overrides: FieldOverrides, default_table: str) -> None:
    field = str(table.main_concept_field)
    if value_lookup := overrides.lookups.pop(field, None):
        if not all(value for value, _ in value_lookup.values):
            raise RuleError('cannot list "*" or "". Other codes get concept 0.', "value_mappings", CONCEPT_FIELD)
        lookup = CodeLookup(value_lookup.expression.column, ((None, CodeSystem()),))
        overrides.code_lookups[field] = add_listed_values(lookup, value_lookup)
    if routed := overrides.code_lookups.get(field):
        overrides.code_lookups[field] = routed._replace(field="", role=LookupRole.ROUTED, table=default_table)


def _list_source_columns(block: dict[str, Any]) -> dict[str, str]:
    """Return the first source column that each field of the block reads."""
    columns = {}
    for key in ("references", "value_mappings", "lookups", "field_mappings"):
        for name, node in _get_entries(block, key).items():
            column = dict(node).get("source_field") if type(node) is tuple else node
            column = column[0] if isinstance(column, list) and column else column
            if isinstance(column, str):
                columns[name] = column.strip()
    return columns


def _split_mixed_value(table: CdmTable, overrides: FieldOverrides, column: str | None) -> None:
    """Copy the column of `VALUE_FIELD` to the fields for a number and for text, unless the block fills those."""
    if not column or RESULT_FIELD not in table.fields:
        return
    fields = [name for name in (RESULT_FIELD, TEXT_FIELD) if name in table.fields and name not in overrides.fields]
    overrides.mixed_value_fields = tuple(fields)
    overrides.copies |= dict.fromkeys(fields, ColumnExpression(column))
