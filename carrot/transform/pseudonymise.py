"""Copies source files with their person ids replaced by salted SHA-256 hashes, for the `pseudonymise` command.

`Pseudonymiser` writes the copies. `IdLeakChecker` rejects a file whose layout could put an id outside the id columns,
where it would be copied unhashed.
"""

import logging
import os
from binascii import hexlify
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from hashlib import sha256
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import Indices, find_blank_indices, get_string_buffers, trim_whitespace
from carrot.config.reader_defaults import NA_VALUES
from carrot.errors import ConfigError, InputError
from carrot.extract.parsers.identifiers import raise_if_rounded
from carrot.extract.readers.batch import MissingValues, SourceBatch
from carrot.extract.readers.compression import is_compressed
from carrot.extract.readers.formats import is_binary
from carrot.extract.readers.header import NUMBER_OR_DATE, count_to_last_name, normalize_name
from carrot.extract.readers.options import ReadOptions
from carrot.extract.readers.table import OpenTable, open_table
from carrot.files import replace_atomically
from carrot.load.formats.csv_quoting import join_csv_columns
from carrot.load.formats.gzip_writer import write_blocks

log = logging.getLogger(__name__)

# The length of a SHA-256 digest in hexadecimal.
DIGEST_LENGTH = 64
# Matches words next to a number, as in `Exported for patient 123`.
NOTE_PATTERN = r"\pL\s.*\d|\d.*\s\pL"


@dataclass(frozen=True)
class Pseudonymiser:
    """Writes copies of tabular files in which each value of `id_columns` is replaced by `sha256(id + salt)`."""

    id_columns: Sequence[str]
    salt: str
    read_options: ReadOptions
    # The id values that mean "missing", in addition to `NA_VALUES`.
    na_values: Sequence[str] = ()

    def write_files(self, input_paths: Sequence[Path], output_directory: Path) -> None:
        """Write a copy of each of `input_paths` to `output_directory`. A file that fails leaves no output."""
        inputs_by_output: dict[Path, Path] = {}
        resolved_inputs = {path.resolve() for path in input_paths}
        for input_path in input_paths:
            output_path = output_directory / get_output_name(input_path)
            if output_path in inputs_by_output or output_path.resolve() in resolved_inputs:
                raise ConfigError(f"{input_path} would overwrite {output_path}. Use a different --output-folder.")
            inputs_by_output[output_path] = input_path
        output_directory.mkdir(parents=True, exist_ok=True)
        for output_path, input_path in inputs_by_output.items():
            row_counts: list[int] = []
            blocks = self._generate_blocks(input_path, row_counts)
            with replace_atomically(output_path) as file, closing(blocks):
                write_blocks(file, blocks, compress=is_compressed(output_path))
            id_names = ", ".join(self.id_columns)
            log.info("Wrote %s, with %s hashed in %s rows", output_path, id_names, f"{sum(row_counts):,}")

    def _generate_blocks(self, path: Path, row_counts: list[int]) -> Generator[bytes]:
        """Yield the copy's text, and append each batch's row count to `row_counts`."""
        missing_values = MissingValues([*NA_VALUES, *map(str.strip, self.na_values)])
        # `IdLeakChecker` must be able to tell which columns have no name.
        options = replace(self.read_options, generates_names=False)
        with open_table(path, self.id_columns, options, all_columns=True) as table:
            checker = IdLeakChecker(path, table, self.id_columns, self.read_options)
            if table.rows_above > 0:
                log.info("%s: rows above the header, not copied: %s", path, table.rows_above)
            header = [pa.array([checker.names_by_key[key]]) for key in checker.output_keys]
            yield _format_rows(header, table.separator)
            for batch in table.batches:
                ids = {
                    key: missing_values.replace_with_null(trim_whitespace(batch.columns[key]))
                    for key in checker.id_keys
                }
                checker.check_batch(batch, ids)
                # A missing id is not hashed, or all rows without an id would get the same hash and become one person.
                columns = batch.columns | {
                    key: pc.coalesce(self._hash_ids(values), batch.columns[key]) for key, values in ids.items()
                }
                row_counts.append(len(batch.row_numbers))
                yield _format_rows([columns[key] for key in checker.output_keys], table.separator)

    def _hash_ids(self, ids: pa.Array) -> pa.Array:
        """Return the hexadecimal digest of each of `ids`, with null for null. Each distinct id is hashed once."""
        encoded = ids.dictionary_encode()
        distinct_ids = encoded.dictionary.view(pa.binary())
        salted_ids = pc.binary_join_element_wise(distinct_ids, os.fsencode(self.salt), b"")
        hex_bytes = hexlify(b"".join([sha256(salted_id).digest() for salted_id in salted_ids.to_numpy(False)]))
        offsets = pa.py_buffer(np.arange(0, len(hex_bytes) + 1, DIGEST_LENGTH, dtype=np.int32))
        digests = pa.StringArray.from_buffers(len(distinct_ids), offsets, pa.py_buffer(hex_bytes))
        return digests.take(encoded.indices)


class IdLeakChecker:
    """Selects the columns of an open table to hash and to write, and checks each batch for misplaced ids.

    A column's key is the one that `SourceBatch.columns` uses, and its name is the text in the file's header.
    """

    def __init__(self, path: Path, table: OpenTable, id_columns: Sequence[str], options: ReadOptions) -> None:
        self._path, self._column_indices = path, table.column_indices
        self._header_setting, self._footer_setting = map(options.format_setting, ("header_row", "skip_footer_rows"))
        keys_by_index = {index: key for key, index in table.column_indices.items()}
        self.names_by_key = {key: table.column_names[index] for index, key in sorted(keys_by_index.items())}
        self._id_names = set(map(normalize_name, id_columns))
        # Names are normalized, so columns named `ID` and `id` are both hashed.
        self.id_keys = [key for key, name in self.names_by_key.items() if normalize_name(name) in self._id_names]
        keys = list(self.names_by_key)
        named_count = count_to_last_name(list(self.names_by_key.values()))
        self.output_keys, self._trailing_keys = keys[:named_count], keys[named_count:]
        non_id_keys = [key for key in self.output_keys if key not in self.id_keys]
        self._unnamed_keys = [key for key in non_id_keys if not self.names_by_key[key].strip()]
        # An extra or missing separator cannot move an id that is in the first column.
        self._can_ids_shift = self.id_keys != keys[:1]

    def check_batch(self, batch: SourceBatch, ids: dict[str, pa.Array]) -> None:
        """Raise `InputError` if an id could be outside the id columns.

        Args:
            ids: The trimmed values of each of `id_keys`, with null for a missing id.
        """
        self._reject_second_header(batch)
        batch.raise_if_ragged(
            self._path,
            f"Correct it, since an id could be copied unhashed. For a footer, set {self._footer_setting}. "
            "For another dialect, set `--separator`, `--quote-char` or `--escape-char`.",
        )
        if self._can_ids_shift and len(batch.irregular_rows):
            reason = (
                "its number of separators differs from that of the first rows, so its id could be in another column"
            )
            raise self._create_error(batch.irregular_rows[0], f"{reason}. Correct it.")
        self._check_unnamed_columns(batch, ids)
        self._reject_titles_and_footers(batch, ids)
        for key in ids:
            raise_if_rounded(batch.columns[key], batch.row_numbers, self._path, self.names_by_key[key].strip())

    def _reject_second_header(self, batch: SourceBatch) -> None:
        """Reject a row that contains an id column's name: it is the real header, or the header of a second table."""
        if len(self.names_by_key) <= 1:
            return
        header_names = {normalize_name(name) for name in self.names_by_key.values()} - {""}
        for key in self.names_by_key:
            for index in self._find_id_header_indices(batch.columns[key]):
                row = {row_key: batch.columns[row_key][index].as_py() for row_key in self.names_by_key}
                # A data value, such as the state code `ID`, is in a row that also has a number, a date or a real id.
                has_data = any(map(NUMBER_OR_DATE.fullmatch, row.values())) or any(
                    normalize_name(row[id_key]) not in header_names and any(map(str.isdigit, row[id_key]))
                    for id_key in self.id_keys
                )
                if key in self.id_keys or not has_data:
                    raise self._create_error(
                        batch.row_numbers[index],
                        "it is a second header, so ids could be copied unhashed. Put each table in its own file, "
                        f"or set {self._header_setting}.",
                    )

    def _find_id_header_indices(self, values: pa.Array) -> Indices:
        """Return the indices of the `values` that equal the name of an id column."""
        content = get_string_buffers(values)[0].tobytes()
        # A fast test first: most columns do not even contain the first letter of an id column's name.
        initials = {initial for name in self._id_names for initial in (name[0].lower(), name[0].upper())}
        if not any(initial.encode() in content for initial in initials):
            return np.empty(0, np.intp)
        distinct_values = pc.unique(values)
        is_name = pc.is_in(pc.utf8_lower(trim_whitespace(distinct_values)), pa.array(list(self._id_names)))
        if not is_name.true_count:
            return np.empty(0, np.intp)
        return np.flatnonzero(pc.is_in(values, distinct_values.filter(is_name)).to_numpy(False))

    def _check_unnamed_columns(self, batch: SourceBatch, ids: dict[str, pa.Array]) -> None:
        """Reject a value after the last named column, and an unnamed column that mostly equals an id column."""
        hint = "Remove that column, or name it with `--column-names` and `--header-row`, and hash it if it holds ids."
        row_count = len(batch.row_numbers)
        blank_indices = find_blank_indices([batch.columns[key] for key in self._trailing_keys], row_count)
        if len(blank_indices) < row_count:
            raise self._create_error(
                np.delete(batch.row_numbers, blank_indices)[0],
                f"it has a value after the last named column, so an id could be copied unhashed. {hint}",
            )
        for key in self._unnamed_keys:
            for id_values in ids.values():
                is_copy = pc.equal(trim_whitespace(batch.columns[key]), id_values)
                if is_copy.true_count > is_copy.false_count:
                    raise self._create_error(
                        batch.row_numbers[pc.index(is_copy, True).as_py()],
                        f"the unnamed column {self._column_indices[key] + 1} repeats the id. {hint}",
                    )

    def _reject_titles_and_footers(self, batch: SourceBatch, ids: dict[str, pa.Array]) -> None:
        """Reject a title or footer that contains a number, and that a spreadsheet padded with empty values."""
        first_key, *later_keys = self.output_keys
        if first_key in ids or len(later_keys) < 2 or not all(values.null_count for values in ids.values()):
            return
        indices = find_blank_indices([batch.columns[key] for key in later_keys], len(batch.row_numbers))
        is_note = pc.match_substring_regex(batch.columns[first_key].take(indices), NOTE_PATTERN)
        if is_note.true_count:
            raise self._create_error(
                batch.row_numbers[indices[pc.index(is_note, True).as_py()]],
                "it holds only a note with a number, which could be an id. "
                f"Remove it, or for a footer set {self._footer_setting}.",
            )

    def _create_error(self, row_number: int | np.integer, message: str) -> InputError:
        return InputError(f"{self._path}, row {row_number}: {message}")


def get_output_name(path: Path) -> str:
    """Return the name of the copy of `path`: delimited text, gzip-compressed if `path` is compressed."""
    if not is_compressed(path):
        return f"{path.stem}.csv" if is_binary(path) else path.name
    if path.suffix.lower() == ".gz":
        return path.name
    inner_path = Path(path.stem)
    has_text_suffix = inner_path.suffix and not is_binary(inner_path)
    return f"{inner_path}.gz" if has_text_suffix else f"{inner_path.stem}.csv.gz"


def _format_rows(columns: list[pa.Array], separator: str) -> bytes:
    # This uses only Arrow, because a hook starts the command once per file and Polars is slow to import.
    lines = pc.binary_join_element_wise(join_csv_columns(columns, separator), "", "\n")
    return get_string_buffers(lines)[0].tobytes()
