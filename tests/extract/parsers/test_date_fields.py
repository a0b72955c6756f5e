"""The fixed-width date parser, compared with `datetime.strptime`."""

from datetime import datetime

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from carrot.extract.parsers.date_fields import parse_fixed_width_dates

FORMATS = st.sampled_from(["%d/%m/%Y %H:%M:%S", "%m.%d.%Y", "%Y%m%d", "%Y-%m-%dT%H:%M", "%Y-%m-%dT%H:%M:%SZ"])
# Each typo is (index, number of characters deleted, text inserted).
TYPOS = st.tuples(st.integers(0, 19), st.integers(0, 1), st.text("012369/ :é", max_size=1))


def parse_with_strptime(value, date_format):
    try:
        timestamp = datetime.strptime(value or "", date_format)
    except ValueError:
        return None
    return timestamp if timestamp.year >= 1000 and timestamp.strftime(date_format) == value else None


@given(FORMATS, st.lists(st.tuples(st.datetimes(datetime(1000, 1, 1)), st.none() | TYPOS)))
def test_parse_fixed_width_dates_matches_strptime(date_format, samples):
    values = [datetime(2024, 2, 29).strftime(date_format)]
    values += [values[0].replace("2024", "2023"), values[0].replace("02", "00"), None][: len(samples)]
    for timestamp, typo in samples:
        value, (index, deleted_count, inserted_text) = timestamp.strftime(date_format), typo or (0, 0, "")
        values.append(value[:index] + inserted_text + value[index + deleted_count :])
    actual = parse_fixed_width_dates(pa.array(["skipped", *values]).slice(1), date_format)
    assert actual.to_list() == [parse_with_strptime(value, date_format) for value in values]


def test_parse_fixed_width_dates_month_name_format_returns_none():
    assert parse_fixed_width_dates(pa.array(["02-JAN-2020"]), "%d-%b-%Y") is None
