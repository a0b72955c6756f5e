"""Loads the lookup table behind `zip_to_state` and `zip_to_city` from the file that the task's `zip_table` names."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import trim_whitespace
from carrot.errors import InputError
from carrot.extract.readers.batch import MissingValues
from carrot.extract.readers.header import normalize_name
from carrot.extract.readers.options import ReadOptions
from carrot.extract.readers.table import open_table, read_table
from carrot.load.warehouse.transaction import WarehouseTransaction
from carrot.sql.identifiers import TableName, format_column_definitions, quote_identifier
from carrot.transform.models.plan import truncate_identifier

# A GeoNames file has no header. Its last seven columns are not used.
GEONAMES_COLUMNS = ("country", "zip", "city", "state_name", "state", *"fghijkl")
STATE_COLUMNS = ("stusab", "state_code", "state_id", "state_abbr", "st_abbrev", "state")
FORMAT_HINT = (
    f"Set `zip_table` to GeoNames' postal file, or to a file with zip, city and one of {', '.join(STATE_COLUMNS)}."
)
# GeoNames lists these as countries.
TERRITORIES = ("PR", "VI", "GU", "AS", "MP")
SQL_TYPE_BY_COLUMN = {"carrot_zip": "integer", "carrot_code": "text", "carrot_state": "text", "carrot_city": "text"}


def load_zip_table(transaction: WarehouseTransaction, name: TableName, path: Path, encoding: str) -> list[str]:
    """Create the table `name` from the file at `path`, and return warnings about skipped rows."""
    table, warnings = _build_lookup_table(_read_zip_rows(path, encoding), path)
    insert_rows = partial(transaction.database.insert_batches, schema=table.schema, batches=table.to_batches())
    transaction.create_table(name, format_column_definitions(SQL_TYPE_BY_COLUMN.items()), insert_rows)
    if transaction.database.uses_indexes:
        for column in ("carrot_zip", "carrot_code"):
            index_sql = quote_identifier(truncate_identifier(f"{name.name}_{column}"))
            transaction.query(f"CREATE UNIQUE INDEX IF NOT EXISTS {index_sql} ON {name.sql} ({column})")
    transaction.database.analyze_table(name.sql)
    return warnings


def _build_lookup_table(rows: pa.Table, path: Path) -> tuple[pa.Table, list[str]]:
    """Return one row for each five-digit code, and warnings. The first row that has a state is preferred."""
    digits = pc.replace_substring_regex(rows["zip"], r"^(\d{3,5})(-\d{4}|\.0)$|^(\d{5})\d{4}$", r"\1\3")
    has_code = pc.match_substring_regex(digits, r"^\d{3,5}$").fill_null(False)
    rows_without_code, rows = rows.filter(pc.invert(has_code)), rows.filter(has_code)
    if not len(rows):
        raise InputError(f"{path} has no row with a ZIP code. {FORMAT_HINT}")
    if len(invalid_rows := rows.filter(pc.not_equal(pc.utf8_length(rows["state"]), 2))):
        raise InputError(f"{path}, row {invalid_rows['row'][0]}: its state is not a two-letter code. Correct it.")

    codes, states = pc.utf8_lpad(digits.filter(has_code), 5, "0"), pc.utf8_upper(rows["state"])
    table = pa.table([codes.cast(pa.int32()), codes, states, rows["city"]], list(SQL_TYPE_BY_COLUMN))
    order = pc.sort_indices(states.is_null())
    preferred_indices = order.take(pc.index_in(codes, codes.take(order)))
    conflicting_rows = rows.filter(pc.not_equal(states, states.take(preferred_indices)))
    skipped_rows_by_reason = {
        "they have no ZIP code": rows_without_code,
        "an earlier row maps their code to another state": conflicting_rows,
    }
    warnings = [
        f"{path}: rows skipped because {reason}: {len(skipped_rows):,}, from row {skipped_rows['row'][0]}."
        for reason, skipped_rows in skipped_rows_by_reason.items()
        if len(skipped_rows)
    ]
    return table.take(preferred_indices.unique()), warnings


def _read_zip_rows(path: Path, encoding: str) -> pa.Table:
    """Return the text columns `zip`, `city` and `state` of the file's US rows, and their `row` numbers."""
    options = ReadOptions(encoding)
    # Quotes are ordinary text in a GeoNames file, and only the first row shows whether this is such a file.
    geonames_options = replace(options, unquoted_separators="\t")
    with open_table(path, (), geonames_options) as table:
        header = list(map(normalize_name, table.column_names))
    if "zip" in header:
        column_names = ["zip", "city", next((name for name in STATE_COLUMNS if name in header), STATE_COLUMNS[0])]
    elif len(header) >= len(GEONAMES_COLUMNS):
        column_names = ["zip", "city", "state", "country"]
        options = replace(geonames_options, column_names=GEONAMES_COLUMNS)
    else:
        raise InputError(f"{path} has no column 'zip'. {FORMAT_HINT}")
    missing_values, chunks = MissingValues(()), []
    for batch in read_table(path, column_names, options):
        batch.raise_if_ragged(path, "Correct or remove it.")
        columns = [missing_values.replace_with_null(trim_whitespace(batch.columns[name])) for name in column_names]
        codes, cities, states = columns[:3]
        chunk = pa.table({"zip": codes, "city": cities, "state": states, "row": batch.row_numbers})
        if "country" in column_names:
            countries = columns[-1]
            is_territory = pc.is_in(countries, pa.array(TERRITORIES))
            chunk = chunk.set_column(2, "state", pc.if_else(is_territory, countries, states))
            chunk = chunk.filter(pc.or_(is_territory, pc.equal(countries, "US")))
        chunks.append(chunk)
    return pa.concat_tables(chunks or [pa.table({"zip": pa.array([], pa.string())})])
