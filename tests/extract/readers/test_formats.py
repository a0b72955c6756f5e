"""The registry of binary file formats."""

from pathlib import Path
from pkgutil import resolve_name

import pytest

from carrot.extract.readers.batch import TableReader
from carrot.extract.readers.formats import BINARY_FORMATS, is_binary, is_data_file, is_table_file


@pytest.mark.parametrize("suffix", BINARY_FORMATS)
def test_binary_formats_each_reader_subclasses_table_reader(suffix):
    reader_class = resolve_name(f"carrot.extract.readers.binary.{BINARY_FORMATS[suffix].reader}")
    assert TableReader in reader_class.__mro__


@pytest.mark.parametrize("suffix", BINARY_FORMATS)
def test_is_table_file_binary_format_is_accepted_unless_feather(suffix):
    file_name = f"events{suffix.upper()}"
    assert is_binary(Path(file_name)) and is_data_file(file_name)
    assert is_table_file(file_name) == (suffix != ".feather")
