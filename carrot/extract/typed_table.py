"""Reads table files as typed Arrow batches, for the tasks that load files into tables.

A column's type is declared, or is inferred from its first value. When a later value changes an inferred type, date
order or decimal mark, the files are read again from the start, so the result does not depend on batch sizes.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from carrot.arrays import get_string_buffers, trim_whitespace
from carrot.config.date_format import get_group_names
from carrot.config.reader_defaults import NA_VALUES, NULL_MARKERS
from carrot.config.reader_options import FileOptions, ReaderOptions
from carrot.engine.cancellation import raise_if_cancelled
from carrot.errors import InputError, suggest_name
from carrot.extract.parsers.columns import ARROW_TYPES, ColumnParserRegistry, ConversionError, raise_if_invalid
from carrot.extract.parsers.date_options import DateOptions
from carrot.extract.parsers.type_inference import RowLocation, TextColumnProfile, infer_data_type
from carrot.extract.readers.batch import MissingValues, SourceBatch
from carrot.extract.readers.binary.text_conversion import format_as_text
from carrot.extract.readers.formats import has_schema
from carrot.extract.readers.header import NUMBER_OR_DATE, count_to_last_name, is_data_row, normalize_name
from carrot.extract.readers.options import ReadOptions
from carrot.extract.readers.table import OpenTable, open_table

ROW_NUMBER_COLUMN = "carrot_row"
TYPE_NAMES = {arrow_type: name for name, arrow_type in ARROW_TYPES.items() if name != "decimal"}
DATE_TYPES = ("date", "timestamp")
TYPE_DESCRIPTIONS = {"integer": "a whole number", "boolean": "true or false", "date": "a date"} | {
    **dict.fromkeys(("float", "decimal"), "a number"),
    **dict.fromkeys(("timestamp", "timestamptz"), "a date and time"),
}
SAMPLE_ROW_COUNT = 20
TOTALS_LABEL = re.compile(r"(?:grand )?totals?:?|sum:?", re.IGNORECASE)


@dataclass(frozen=True)
class TypedColumn:
    """One output column of a `TypedTable`.

    Attributes:
        name: Its name in the output.
        data_type: A key of `ARROW_TYPES`, or None to infer it from the values.
        source_columns: Column names or indices in the file. The first that exists is read.
        is_optional: Whether a file may lack the column, whose values are then null.
        max_size: The maximum number of characters of text, bits of an integer, or digits before a decimal's point.
    """

    name: str
    data_type: str | None
    source_columns: tuple[str | int, ...]
    is_optional: bool = False
    max_size: int | None = None


class TypedTable:
    """The rows of `files`, converted to the types of `fields`.

    With `adds_row_numbers`, the last column is `ROW_NUMBER_COLUMN`: each row's number in its file.
    """

    def __init__(
        self,
        files: Sequence[Path],
        fields: Sequence[TypedColumn],
        options: ReaderOptions,
        read_options: ReadOptions,
        adds_row_numbers: bool = False,
    ) -> None:
        self._files, self._options, self._read_options = files, options, read_options
        self._fields = [_infer_type_from_format(field, options) for field in fields]
        self._adds_row_numbers = adds_row_numbers
        # By field name. A type is None until a value determines it.
        self._data_types = {field.name: field.data_type for field in self._fields}
        self._parsers = ColumnParserRegistry(options)
        self._profiles: dict[str, TextColumnProfile] = {}
        self._missing_text = MissingValues((*NULL_MARKERS, *options.na_values))
        self._missing_typed = MissingValues((*NA_VALUES, *map(str.lower, NA_VALUES), *options.na_values))
        self.warnings: list[str] = []

    def read_into(self, consume: Callable[[dict[str, str], pa.Schema, Iterator[pa.RecordBatch]], None]) -> None:
        """Call `consume` with each column's type name, the schema and the batches, which it must exhaust.

        If later values change a type or a convention, `consume` is called again with all rows, and must discard
        those of the earlier call.
        """
        declared_types = {field.name: field.data_type for field in self._fields}
        while True:
            batches = self._convert_batches()
            first_batches = list(islice(batches, 1))
            initial_types = dict(self._data_types)
            type_names = {name: data_type or "text" for name, data_type in initial_types.items()}
            schema = pa.schema([(name, ARROW_TYPES[type_name]) for name, type_name in type_names.items()])
            if self._adds_row_numbers:
                schema = schema.append(pa.field(ROW_NUMBER_COLUMN, pa.int64()))
            # After a type changes, the remaining batches are converted only to find any further changes.
            valid_batches = (arrays for arrays in chain(first_batches, batches) if self._data_types == initial_types)
            consume(type_names, schema, (pa.record_batch(arrays, schema) for arrays in valid_batches))
            if self._data_types == initial_types:
                if not (misread_names := self._parsers.update_inferred_options()):
                    break
                self._data_types |= {name: declared_types[name] for name in misread_names}
            self._parsers.reset_parsers()
        self._add_text_column_warnings()

    def _add_text_column_warnings(self) -> None:
        """Warn of each column that became text although most of its values have one type. It may read all files."""
        profiles = {name: profile for name, profile in self._profiles.items() if profile.needs_counting}
        if not profiles:
            return
        for path, batch in self._read_batches():
            for name, profile in profiles.items():
                values = self._missing_typed.replace_with_null(trim_whitespace(format_as_text(batch.columns[name])))
                profile.count_batch(values, batch.row_numbers, str(path))
        has_century = self._options.max_two_digit_year is not None
        for field in self._fields:
            if field.name not in profiles:
                continue
            if warning := profiles[field.name].get_warning(field.source_columns[0], has_century):
                self.warnings.append(warning)

    def _convert_batches(self) -> Iterator[list[pa.Array]]:
        for path, batch in self._read_batches():
            arrays = [self._convert_or_retype_column(field, batch, path) for field in self._fields]
            yield [*arrays, pa.array(batch.row_numbers, pa.int64())] if self._adds_row_numbers else arrays

    def _read_batches(self) -> Iterator[tuple[Path, SourceBatch]]:
        """Yield each batch with its file. Its columns are keyed by field name."""
        required_columns = [
            column
            for field in self._fields
            if not field.is_optional and len(field.source_columns) == 1
            for column in field.source_columns
            if isinstance(column, str)
        ]
        # Any other field is looked up in each file's header.
        all_columns = len(required_columns) < len(self._fields)
        for path in self._files:
            with open_table(path, list(dict.fromkeys(required_columns)), self._read_options, all_columns) as table:
                keys = _find_column_keys(self._fields, table, path)
                can_have_totals = self._options.skip_footer_rows is None and not has_schema(path)
                for batch in _reject_totals_row(path, table.batches) if can_have_totals else table.batches:
                    raise_if_cancelled()
                    batch.raise_if_ragged(path)
                    empty_column = pa.repeat("", len(batch.row_numbers))
                    columns = {name: batch.columns[key] if key else empty_column for name, key in keys.items()}
                    numeric_names = frozenset(name for name, key in keys.items() if key in batch.numeric_columns)
                    yield path, SourceBatch(columns, batch.row_numbers, numeric_columns=numeric_names)

    def _convert_or_retype_column(self, field: TypedColumn, batch: SourceBatch, path: Path) -> pa.Array:
        """Parse the values of `field`. An invalid one is an error if the type is declared, and else changes it."""
        try:
            values = self._parse_column(field, batch, path)
            _check_max_size(field, values)
            return values
        except ConversionError as error:
            row = int(batch.row_numbers[error.index])
            if field.data_type:
                raise InputError(_format_conversion_error(path, row, field, error.hint)) from None
            if self._parsers.discard_inferred_type(field.name, field.source_columns[0]):
                self._data_types[field.name] = None
            else:
                self._data_types[field.name] = "text"
                self._get_or_create_profile(field).error_location = RowLocation(str(path), row)
        return self._convert_or_retype_column(field, batch, path)

    def _parse_column(self, field: TypedColumn, batch: SourceBatch, path: Path) -> pa.Array:
        name, column_name = field.name, field.source_columns[0]
        column, data_type = batch.columns[name], self._data_types[name]
        if column.type != pa.string():
            has_na_dates = data_type in DATE_TYPES and self._parsers.get_date_options(name, column_name).na_values
            if _get_type_name(column.type) == data_type and not has_na_dates:
                return column.cast(ARROW_TYPES[str(data_type)], safe=False)
            column = format_as_text(column)
        column = trim_whitespace(column)
        if field.data_type == "text":
            return self._missing_text.replace_with_null(column)
        values = self._missing_typed.replace_with_null(column)
        if data_type is None and values.null_count < len(values):
            first_value = values[pc.index(values.is_valid(), True).as_py()].as_py()
            date_format = self._parsers.get_date_options(name, column_name).date_format
            self._data_types[name] = data_type = infer_data_type(first_value, date_format)
        if data_type is None or data_type == "text":
            self._get_or_create_profile(field).sample_batch(values)
            return self._missing_text.replace_with_null(column)
        is_inferred, has_stored_numbers = not field.data_type, name in batch.numeric_columns
        parser = self._parsers.get_or_create_parser(path, name, column_name, is_inferred, has_stored_numbers)
        parsed = parser.parse_values(data_type, values, batch.row_numbers)
        self._data_types[name] = field.data_type or TYPE_NAMES[parsed.type]
        return parsed

    def _get_or_create_profile(self, field: TypedColumn) -> TextColumnProfile:
        if field.name not in self._profiles:
            date_options = self._parsers.get_date_options(field.name, field.source_columns[0])
            self._profiles[field.name] = TextColumnProfile(date_options.date_format)
        return self._profiles[field.name]


def open_typed_table(files: Sequence[Path], options: FileOptions) -> TypedTable:
    """Return a table with every column of `files`. Columns with the same name in different files are one column.

    Raises:
        InputError: A header is doubtful or repeats a name, or `options.columns` names a column that no file has.
    """
    read_options = ReadOptions.from_config(options)
    declared_types = {normalize_name(name): data_type for name, data_type in options.columns.items()}
    is_header_detected = options.header_row is None and not options.column_names
    fields: dict[str, TypedColumn] = {}
    warnings = []
    for path in files:
        with open_table(path, (), read_options, all_columns=True) as table:
            checks_header = is_header_detected and not has_schema(path)
            if checks_header and is_data_row(table.column_names):
                raise InputError(
                    f"{path}: row {table.rows_above + 1} looks like data, and not like a header. "
                    "Set `header_row` to the header's row, or to 0 if there is none."
                )
            first_batches = list(islice(table.batches, 1))
            if checks_header and first_batches:
                _reject_second_header(path, table, first_batches[0])
            indices_by_key: dict[str, int] = {}
            for index in range(_count_columns(table, chain(first_batches, table.batches))):
                header_name = table.column_names[index].strip()
                name = header_name or f"column{index}"
                key = normalize_name(name)
                if indices_by_key.setdefault(key, index) != index:
                    raise InputError(
                        f"{path}: columns {indices_by_key[key] + 1} and {index + 1} have the same name. "
                        "Rename one, or add a header if the file has none."
                    )
                field = TypedColumn(name, declared_types.get(key), (header_name or index,), is_optional=True)
                fields.setdefault(key, field)
            if table.rows_above and is_header_detected:
                warnings.append(f"{path}: its header is row {table.rows_above + 1}, and the rows above it are skipped.")
    if unknown_names := [name for name in options.columns if normalize_name(name) not in fields]:
        hint = suggest_name(unknown_names[0], (field.name for field in fields.values()))
        raise InputError(f"`columns` names '{unknown_names[0]}', which {files[0]} lacks. {hint}")
    typed_table = TypedTable(files, list(fields.values()), options, read_options)
    typed_table.warnings += warnings
    return typed_table


def _infer_type_from_format(field: TypedColumn, options: ReaderOptions) -> TypedColumn:
    """Return `field` with a date type, if it has no type and `date_format` names its column."""
    if field.data_type or not isinstance(options.date_format, dict):
        return field
    date_format = DateOptions.from_config(options, str(field.source_columns[0])).date_format
    group_names = set(get_group_names(date_format or ""))
    # A timestamp would lose the time zone.
    if not group_names or group_names & {"utc_offset", "zone_name"}:
        return field
    return replace(field, data_type="timestamp" if "hour" in group_names else "date")


def _list_keys_in_file_order(table: OpenTable) -> list[str]:
    return sorted(table.column_indices, key=table.column_indices.__getitem__)


def _count_columns(table: OpenTable, batches: Iterator[SourceBatch]) -> int:
    """Return the number of columns up to the last with a name or a value. It may read `batches`."""
    keys, column_count = _list_keys_in_file_order(table), count_to_last_name(table.column_names)
    while column_count < len(keys) and (batch := next(batches, None)):
        raise_if_cancelled()
        for index in range(column_count, len(keys)):
            if len(get_string_buffers(trim_whitespace(batch.columns[keys[index]]))[0]):
                column_count = index + 1
    return column_count


def _find_column_keys(fields: Sequence[TypedColumn], table: OpenTable, path: Path) -> dict[str, str | None]:
    """Return, by field name, the key of the field's column in `table.batches`. None if it is optional and absent."""
    keys_by_index = {index: key for key, index in table.column_indices.items()}
    first_indices = {normalize_name(name): index for index, name in reversed(list(enumerate(table.column_names)))}

    def find_key(field: TypedColumn) -> str | None:
        for source in field.source_columns:
            if source in table.column_indices:
                return str(source)
            index = source if isinstance(source, int) else first_indices.get(normalize_name(source), -1)
            if index in keys_by_index:
                return keys_by_index[index]
        if not field.is_optional:
            raise InputError(
                f"{path} has no column {' or '.join(map(repr, field.source_columns))}. "
                "Correct the name in the file, or in the model or config."
            )
        return None

    return {field.name: find_key(field) for field in fields}


def _get_type_name(stored_type: pa.DataType) -> str | None:
    """Return the key of `ARROW_TYPES` that can hold all values of `stored_type` without parsing, if any."""
    if pa.types.is_integer(stored_type) and stored_type != pa.uint64():
        return "integer"
    if pa.types.is_timestamp(stored_type):
        return "timestamptz" if stored_type.tz else "timestamp"
    return TYPE_NAMES.get(stored_type)


def _check_max_size(field: TypedColumn, values: pa.Array) -> None:
    """Raise `ConversionError` if any of `values` exceeds `field.max_size`."""
    if (max_size := field.max_size) is None:
        return
    if field.data_type == "decimal":
        raise_if_invalid(pc.greater_equal(pc.abs(values.cast(pa.float64())), 10.0**max_size), "It is too large.")
    elif field.data_type == "text":
        raise_if_invalid(pc.greater(pc.utf8_length(values), max_size), f"It has more than {max_size} characters.")
    else:
        limit = 1 << (max_size - 1)
        raise_if_invalid(pc.or_(pc.less(values, -limit), pc.greater_equal(values, limit)), "It is too large.")


def _format_conversion_error(path: Path, row: int, field: TypedColumn, hint: str) -> str:
    expected = TYPE_DESCRIPTIONS.get(str(field.data_type))
    failure = f"is not {expected}" if expected and not hint else "does not fit its type"
    message = f"{path}, row {row}, column '{field.source_columns[0]}': this value {failure}."
    return " ".join(filter(None, (message, hint, "Correct it, or give the column another type.")))


def _reject_second_header(path: Path, table: OpenTable, batch: SourceBatch) -> None:
    """Raise `InputError` if the first row of `batch` holds column names or units, which would be loaded as data."""
    columns = _to_trimmed_lists(batch.columns[key][:SAMPLE_ROW_COUNT] for key in _list_keys_in_file_order(table))
    first_row = [column[0] for column in columns if len(column) > 1]
    if not first_row or any(map(NUMBER_OR_DATE.fullmatch, first_row)):
        return
    has_label_over_numbers = any(
        label not in ("", *NA_VALUES) and any(values) and all(map(NUMBER_OR_DATE.fullmatch, filter(None, values)))
        for label, *values in columns
    )
    # The first column has no name in many exports of a data frame.
    has_names = any(
        value and not name.strip() for name, value in zip(table.column_names[1:], first_row[1:], strict=False)
    )
    has_units = not first_row[0] and all(columns[0][1:])
    if has_label_over_numbers and (has_names or has_units):
        row = batch.row_numbers[0]
        raise InputError(
            f"{path}: row {row} looks like column names or units, and not like data. For names, set `header_row: "
            f"{row}`. For units, set `column_names` as well. If it is data, set `header_row: {table.rows_above + 1}`."
        )


def _reject_totals_row(path: Path, batches: Iterable[SourceBatch]) -> Iterator[SourceBatch]:
    """Yield `batches`, and then raise `InputError` if their last row is a row of totals."""
    last_batch = None
    for batch in batches:
        last_batch = batch if len(batch.row_numbers) else last_batch
        yield batch
    if last_batch and _has_totals_row(last_batch):
        raise InputError(
            f"{path}, row {last_batch.row_numbers[-1]}: it looks like a row of totals. "
            "Set `skip_footer_rows: 1` to skip it, or `skip_footer_rows: 0` to load it."
        )


def _has_totals_row(batch: SourceBatch) -> bool:
    """Return whether only the last row has a label such as `Total`, and it is blank in an otherwise full column."""
    text_columns = (column for column in batch.columns.values() if column.type == pa.string())
    columns = _to_trimmed_lists(column[-SAMPLE_ROW_COUNT:] for column in text_columns)
    if len(batch.row_numbers) < 2 or not any(TOTALS_LABEL.fullmatch(column[-1]) for column in columns):
        return False
    has_earlier_label = any(TOTALS_LABEL.fullmatch(value) for column in columns for value in column[:-1])
    return not has_earlier_label and any(all(column[:-1]) and not column[-1] for column in columns)


def _to_trimmed_lists(columns: Iterable[pa.Array]) -> list[list[str]]:
    return [[value.strip() for value in column.to_pylist()] for column in columns]
