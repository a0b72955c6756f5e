"""Tests of how `SocrataSource` parses CSV pages."""

import pytest

from carrot.errors import TransientError
from carrot.extract.portals.socrata import SocrataSource
from tests.support.portals import DATASET_ID, FakeSocrata, serve_portal

# Text that the table reader treats specially in files that people export.
SPECIAL_VALUES = [
    "---",
    "(2 rows affected)",
    "C:\\",
    'a \\"b\\" c',
    "\\N",
    ".",
    "id",
    "sep=;",
    "\x1a",
    "\ufeffa",
    "a,b\nc,d\ne,f",
    'a"\r\n"b',
    " a\t",
]


def fetch_rows(portal):
    source = SocrataSource(DATASET_ID, portal.url, "", "", page_size=2, timeout=5)
    pages = source.fetch_pages_and_set_types(source.fetch_info(""))
    return [tuple(row.values()) for page in pages for row in page.to_pylist()]


@pytest.mark.parametrize("column_count", [1, 2])
@pytest.mark.parametrize("value", SPECIAL_VALUES)
def test_socrata_page_special_value_is_read_literally(value, column_count):
    rows = [(value, value), (value, None), ("x", value), (value, "y"), (value, value)]
    expected_rows = [row[:column_count] for row in rows]
    with serve_portal(FakeSocrata) as portal:
        portal.publish_rows(*expected_rows, **dict.fromkeys(["id", "note"][:column_count], "text"))
        assert fetch_rows(portal) == expected_rows


@pytest.mark.parametrize("content", ['id,note\n1,"first line\n', "id,note\n1,a,b\n", "id,note\n1\n", "id,id\n1,2\n"])
def test_socrata_page_truncated_or_malformed_raises_transient_error(content):
    with serve_portal(FakeSocrata) as portal:
        portal.publish_rows(id="text", note="text")
        portal.respond_with_csv = lambda header, rows: (200, content, {})
        with pytest.raises(TransientError, match="is truncated, or is not CSV"):
            fetch_rows(portal)
