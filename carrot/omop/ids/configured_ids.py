"""Reads the ids that the user configures.

`person_id_map` holds the person ids that another tool assigned, and `indexing_conf` holds each table's first id.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import polars as pl
import pyarrow as pa

from carrot.config.omop import MAX_CDM_ID, OutputOptions, PersonIdMapConfig
from carrot.engine.ledger import Ledger
from carrot.errors import ConfigError, InputError, format_os_error, suggest_name
from carrot.extract.parsers.identifiers import raise_if_rounded
from carrot.extract.readers.table import read_table
from carrot.files import compute_digest
from carrot.omop import cdm
from carrot.omop.ids.person_registry import PersonRegistry
from carrot.omop.state.catalog import OutputCatalog
from carrot.omop.state.store import ContentStore
from carrot.omop.table_specs import SOURCE_ID_COLUMN, TARGET_ID_COLUMN

# By tool, the column that holds the integer `person_id`. The other column holds the source id.
PERSON_ID_COLUMNS = {"carrot-cdm": SOURCE_ID_COLUMN, "carrot-transform": TARGET_ID_COLUMN, "carrot": TARGET_ID_COLUMN}
FIRST_IDS_FORMAT_HINT = (
    'the file must be UTF-8 JSON like {"person": 1000}, or CSV with lines like `person,1000`, '
    "with no header and no thousands separators."
)


def import_person_id_map(store: ContentStore, catalog: OutputCatalog, options: OutputOptions, ledger: Ledger) -> None:
    """Add the ids of `person_id_map` to the person registry, unless the same files were already imported."""
    config = options.person_id_map
    if not config or not (files := config.list_files()):
        return
    digest = compute_digest(config.tool, [ledger.get_file_digest(file) for file in files])
    if digest != catalog.person_id_map_digest:
        pairs = read_person_id_map(config)
        registry = PersonRegistry(store, catalog.registry_file)
        registry.import_person_ids(pairs["source_id"], pairs["person_id"], f"`person_id_map` {config.path}")
        catalog.registry_file, catalog.person_id_map_digest = registry.save_to_store(), digest


def read_person_id_map(config: PersonIdMapConfig) -> pl.DataFrame:
    """Return the distinct pairs in the files of `config`, in the columns `source_id` and `person_id`.

    Raises:
        ConfigError: A file is unreadable, the map is empty or not one-to-one, or its columns are ambiguous.
    """
    rows = pl.concat([_read_id_map_file(file) for file in config.list_files()])
    if rows.is_empty():
        # Otherwise, new ids would be assigned permanently instead of the intended ones.
        raise ConfigError(f"`person_id_map` {config.path} lists no ids. Export it again.")
    integers = {
        name: rows[name].str.extract(r"^([1-9][0-9]*)(?:\.0)?$").cast(pl.Int32, strict=False)
        for name in (TARGET_ID_COLUMN, SOURCE_ID_COLUMN)
    }
    are_both_integers = not any(column.has_nulls() for column in integers.values())
    if not config.tool and are_both_integers and not rows[SOURCE_ID_COLUMN].equals(rows[TARGET_ID_COLUMN]):
        raise ConfigError(
            f"{config.path}: both columns are integers, and the two older tools give them opposite meanings. "
            f"Name the one that wrote it: `person_id_map: {{path: {config.path}, tool: carrot-cdm}}`, "
            "or `tool: carrot-transform`."
        )
    inferred_column = min(integers, key=lambda name: integers[name].null_count())
    id_column = PERSON_ID_COLUMNS[config.tool] if config.tool else inferred_column
    pairs = rows.with_columns(
        source_id=SOURCE_ID_COLUMN if id_column == TARGET_ID_COLUMN else TARGET_ID_COLUMN, person_id=integers[id_column]
    ).unique(["source_id", "person_id"], keep="first", maintain_order=True)
    for is_invalid, message in (
        (pl.col("person_id").is_null(), f"{id_column} is not a whole number from 1 to {MAX_CDM_ID}"),
        (pl.col("source_id") == "", "the source id is empty"),
        (~pl.col("source_id").is_first_distinct(), "this source id already has another person id"),
        (~pl.col("person_id").is_first_distinct(), "this person id already belongs to another source id"),
    ):
        if len(invalid_rows := pairs.filter(is_invalid)):
            raise ConfigError(f"{invalid_rows['file'][0]}, row {invalid_rows['row'][0]}: {message}. Correct that row.")
    return pairs


def _read_id_map_file(path: Path) -> pl.DataFrame:
    """Return both id columns as trimmed text, with the columns `file` and `row` for messages."""
    frames = [pl.DataFrame(schema={SOURCE_ID_COLUMN: pl.String, TARGET_ID_COLUMN: pl.String, "row": pl.UInt32})]
    try:
        for batch in read_table(path, [SOURCE_ID_COLUMN, TARGET_ID_COLUMN]):
            batch.raise_if_ragged(path)
            for name, ids in batch.columns.items():
                raise_if_rounded(ids, batch.row_numbers, path, name)
            frames.append(pl.DataFrame(pa.table(batch.columns | {"row": batch.row_numbers})))
    except InputError as error:
        raise ConfigError(
            f"`person_id_map`: {error} (Reader options do not apply to this file. It must be UTF-8, with a header.)"
        ) from None
    return pl.concat(frames, how="diagonal").with_columns(pl.col(pl.String).str.strip_chars(), file=pl.lit(str(path)))


class _FirstIdEntry(NamedTuple):
    """One entry of `indexing_conf`, before it is validated."""

    location: str
    table: str
    first_id: object


def load_first_ids(options: OutputOptions) -> dict[str, int]:
    """Return the first id of each CDM table that `indexing_conf` names, whether it is a mapping or a file.

    Raises:
        ConfigError: The file is unreadable, or an entry is invalid.
    """
    setting, tables = options.indexing_conf, cdm.get_tables(options.cdm_version)
    if isinstance(setting, Path):
        entries = _read_first_ids(setting)
    else:
        entries = [_FirstIdEntry("`indexing_conf`", *pair) for pair in setting.items()]
    first_ids = {}
    for location, table, first_id in entries:
        if table not in tables:
            raise ConfigError(f"{location}: there is no table '{table}'. {suggest_name(table, tables)}")
        if table in first_ids:
            raise ConfigError(f"{location}: {table} appears twice. Remove one.")
        digits = str(first_id).strip().removesuffix(".0")
        if not digits.isdecimal() or len(digits) > 10 or not 0 < int(digits) <= MAX_CDM_ID:
            raise ConfigError(f"{location}: give {table} a whole number from 1 to {MAX_CDM_ID}.")
        first_ids[table] = int(digits)
    return first_ids


def _read_first_ids(path: Path) -> list[_FirstIdEntry]:
    location = f"`indexing_conf` {path}"
    try:
        text = path.read_text("utf-8-sig")
        if path.suffix.lower() == ".json":
            # An object is parsed to a tuple of pairs, which preserves duplicate keys for `load_first_ids` to report.
            if type(pairs := json.loads(text, object_pairs_hook=tuple)) is tuple:
                return [_FirstIdEntry(location, *pair) for pair in pairs]
        elif entries := list(_parse_first_id_lines(text, location)):
            return entries
    except OSError as error:
        raise ConfigError(f"Cannot read `indexing_conf` {format_os_error(error)}. Correct it.") from None
    except json.JSONDecodeError as error:
        location += f", line {error.lineno}"
    except ValueError, RecursionError:
        pass
    raise ConfigError(f"{location}: {FIRST_IDS_FORMAT_HINT}")


def _parse_first_id_lines(text: str, file_location: str) -> Iterator[_FirstIdEntry]:
    """Parse `table,id` lines. Any separator, quote or space delimits fields, since no table name or id contains one."""
    for line_number, line in enumerate(text.splitlines(), 1):
        location, fields = f"{file_location}, line {line_number}", re.findall(r'[^\s,;|"]+', line)
        if len(fields) == 2:
            yield _FirstIdEntry(location, *fields)
        elif fields:
            raise ConfigError(f"{location}: {FIRST_IDS_FORMAT_HINT}")
