"""The table formats, and their detection by file extension.

The functions that take a `Path` choose how to read a file. Those that take a `file_name` classify the files of a
dump, which is stricter: a dump cannot hold Feather, or a compressed binary file.
"""

import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from carrot.errors import InputError
from carrot.extract.readers.header import normalize_name


class BinaryFormat(NamedTuple):
    """How to read a format other than delimited text.

    Attributes:
        reader: Its `TableReader`, as `module:class` within `binary/`. Only the worker process imports it.
        has_schema: Whether column names are stored apart from the rows, so that no header or footer is searched for.
        extra: The package extra that the reader needs, if any.
        extra_modules: The modules that `extra` installs.
    """

    reader: str
    has_schema: bool = True
    extra: str | None = None
    extra_modules: tuple[str, ...] = ()


_COLUMNAR = BinaryFormat("columnar:ColumnarReader")
_STATISTICAL = BinaryFormat("statistical:StatisticalReader", extra="stats", extra_modules=("pyreadstat",))
BINARY_FORMATS = {
    ".xlsx": BinaryFormat("xlsx:XlsxReader", has_schema=False),
    ".xls": BinaryFormat("xls:XlsReader", has_schema=False),
    **dict.fromkeys((".parquet", ".feather"), _COLUMNAR),
    **dict.fromkeys((".sas7bdat", ".xpt", ".dta", ".sav"), _STATISTICAL),
}
ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
COMPRESSED_SUFFIXES = (*ARROW_CODECS, ".zip")

# Regular expression alternatives for the extensions in a dump.
_TEXT = "csv|tsv|txt|dat|psv|tab"
_UNSUPPORTED_ARCHIVES = r"7z|rar|tar|tgz|tbz2?|txz|tar\.\w+|zip\.\w*\d|7z\.\d+|z\d\d"
_DATABASES = "accdb|mdb|sqlite3?|db|duckdb"
_UNSUPPORTED_TABLES = "json|jsonl|ndjson|xml|avro|orc|arrow|feather|ods|xlsb|xlsm|dbf|rds|rdata"
_BINARY = "|".join(suffix[1:] for suffix in BINARY_FORMATS if suffix[1:] not in _UNSUPPORTED_TABLES.split("|"))
_COMPRESSION = "|".join(suffix[1:] for suffix in COMPRESSED_SUFFIXES)

TABLE_EXTENSION = re.compile(rf"\.(?:(?:{_TEXT})(?:\.(?:{_COMPRESSION}))?|{_BINARY}|{_COMPRESSION})$", re.IGNORECASE)
COMPRESSION_EXTENSION = re.compile(rf"\.(?:{_COMPRESSION})$", re.IGNORECASE)
ARCHIVE_EXTENSION = re.compile(rf"\.(?:zip|{_UNSUPPORTED_ARCHIVES})$", re.IGNORECASE)
# Formats that can hold several tables.
CONTAINER_EXTENSION = re.compile(rf"\.(?:zip|{_UNSUPPORTED_ARCHIVES}|{_DATABASES})$", re.IGNORECASE)
UNSUPPORTED_EXTENSION = re.compile(
    rf"\.(?:{_UNSUPPORTED_ARCHIVES}|{_DATABASES}|{_UNSUPPORTED_TABLES}|xz|lz4|gpg|pgp)"
    rf"(?:\.(?:{_COMPRESSION}))?$|\.(?:{_BINARY})\.(?:{_COMPRESSION})$",
    re.IGNORECASE,
)


def is_binary(path: Path) -> bool:
    """Return whether `path` is a table in any format but delimited text."""
    return path.suffix.lower() in BINARY_FORMATS or path.is_dir()


def is_parquet(path: Path) -> bool:
    """Return whether `path` is a Parquet file or a directory, which must hold Parquet files."""
    return path.suffix.lower() == ".parquet" or path.is_dir()


def get_binary_format(path: Path) -> BinaryFormat:
    """Return the format of the binary table at `path`. A directory or an unknown extension is read as Parquet."""
    return _COLUMNAR if path.is_dir() else BINARY_FORMATS.get(path.suffix.lower(), _COLUMNAR)


def has_schema(path: Path) -> bool:
    """Return whether `path` stores its column names apart from its rows."""
    return is_binary(path) and get_binary_format(path).has_schema


def make_corrupt_file_error(path: Path) -> InputError:
    """Return the error for a file that its reader rejects. It replaces the library's, which may quote source values."""
    return InputError(
        f"Cannot read {path}: it is damaged, truncated, or not what its extension says. Export or copy it again."
    )


@lru_cache(maxsize=4096)
def is_table_file(file_name: str) -> bool:
    """Return whether `file_name` has the extension of a table that a dump can hold."""
    name = normalize_name(file_name)
    return bool(TABLE_EXTENSION.search(name)) and not UNSUPPORTED_EXTENSION.search(name)


def is_text_table_file(file_name: str) -> bool:
    """Return whether `file_name` has the extension of delimited text, compressed or not."""
    return is_table_file(file_name) and not re.search(rf"\.(?:{_BINARY})$", file_name, re.IGNORECASE)


def is_data_file(file_name: str) -> bool:
    """Return whether `file_name` has the extension of a table, a database or an archive, supported or not."""
    return is_table_file(file_name) or bool(UNSUPPORTED_EXTENSION.search(file_name))


def is_zip(file_name: str) -> bool:
    """Return whether `file_name` ends with `.zip`, in any case."""
    return file_name.lower().endswith(".zip")


def strip_table_extension(file_name: str) -> str:
    """Return `file_name` without its table extension: `dx` for `dx.csv.gz`."""
    return TABLE_EXTENSION.sub("", file_name.strip()).strip()


def strip_compression_extension(file_name: str) -> str:
    """Return `file_name` without its compression extension: `dx.csv` for `dx.csv.gz`."""
    return COMPRESSION_EXTENSION.sub("", file_name)
