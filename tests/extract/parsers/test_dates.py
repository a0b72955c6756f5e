"""`DateParser`: supported formats, invalid dates, `date_format`, and format inference."""

from datetime import datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from carrot.config.reader_options import ReaderOptions
from carrot.extract.parsers.date_options import DateOptions
from carrot.extract.parsers.dates import MIN_VALUES_TO_LEARN, DateParser, DateParseStatus

FORMATS = [
    "%Y-%m-%d",
    "%Y-%m-%d %H:%M",
    "%Y-%m-%dT%H:%M:%S",
    "%Y-%m-%d %I:%M:%S %p",
    "%d/%m/%Y %H:%M",
    "%d-%b-%Y",
    "%d %B %Y",
    "%Y%m%d",
    "%Y%m%d%H%M%S",
]
TOKENS = [
    *("2020", "1975", "0000", "9999", "00", "1", "02", "12", "13", "31", "60", "Jan", "SEPT", "nd"),
    *("-", "/", ".", ":", " ", ",", "T", "Z", "+", "PM", "%", "\n", "\u00a0", "\u0663", "\u017f"),
]
TIMESTAMPS = st.datetimes(datetime(1900, 1, 1), datetime(2099, 1, 1))


def parse_dates(values, date_order="dmy"):
    """Return a (timestamp, status) pair for each of `values`."""
    dates = DateParser("here", DateOptions(date_order)).parse_dates(
        pa.array(values, pa.string()), np.arange(len(values))
    )
    return list(zip(dates.timestamps, dates.statuses, strict=True))


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("2020-01-03T14:15:16", "2020-01-03 14:15:16"),
        ("2020-01-03 02:15:16 PM", "2020-01-03 14:15:16"),
        ("2020-01-03 12:05 am", "2020-01-03 00:05:00"),
        ("2020-01-03T23:30:00-05:00", "2020-01-03 23:30:00"),
        ("2020-01-03T23:30:00.999Z", "2020-01-03 23:30:00"),
        ("02-JAN-2020", "2020-01-02 00:00:00"),
        ("2 January 2020", "2020-01-02 00:00:00"),
        ("January 2nd, 2020", "2020-01-02 00:00:00"),
        ("02JAN2020:03:04:05", "2020-01-02 03:04:05"),
        ("20200102", "2020-01-02 00:00:00"),
        ("2020/01/02", "2020-01-02 00:00:00"),
        ("20200102.0", "2020-01-02 00:00:00"),
        ("02012020", "2020-01-02 00:00:00"),
        ("2020-01-15-10.30.00", "2020-01-15 10:30:00"),
        ("2020-01-15-10.30.00.123456", "2020-01-15 10:30:00"),
        ("Wednesday, January 15, 2020", "2020-01-15 00:00:00"),
        ("Wed, 15 Jan 2020 10:30:00 +0100", "2020-01-15 10:30:00"),
        ("Wed Jan 15 10:30:00 GMT 2020", "2020-01-15 10:30:00"),
        ("Thu Jan  2 10:30:00 2020", "2020-01-02 10:30:00"),
        ("Wed Jan 15 2020 10:30:00 GMT+0100 (Central European Time)", "2020-01-15 10:30:00"),
        ("2020-01-15 (Wed)", "2020-01-15 00:00:00"),
        ("9999-12-31", "9999-12-31 00:00:00"),
    ],
)
@pytest.mark.parametrize("repeat_count", [1, MIN_VALUES_TO_LEARN])
def test_date_parser_supported_format_gives_timestamp(value, expected, repeat_count):
    assert set(parse_dates([value] * repeat_count)) == {(datetime.fromisoformat(expected), DateParseStatus.OK)}


@pytest.mark.parametrize(
    "value",
    [
        *("2020-02-30", "2020-01-03 25:00:00", "2020-01-03 23:59:60", "0020-01-03", "2020013"),
        *("x", "Thu 15 Jan 2020", "2020-01-15-05:00", "197513"),
    ],
)
@pytest.mark.parametrize("repeat_count", [1, MIN_VALUES_TO_LEARN])
def test_date_parser_invalid_date_gives_invalid_status(value, repeat_count):
    assert set(parse_dates([value] * repeat_count)) == {(None, DateParseStatus.INVALID)}


@pytest.mark.parametrize(
    ("value", "date_format", "expected"),
    [
        ("2020-046", "%Y-%j", "2020-02-15"),
        ("2021-366", "%Y-%j", None),
        ("5 März 2020", "%d %B %Y", None),
        ("2020年1月5日", "%Y年%m月%d日", "2020-01-05"),
        ("10:30:05.5 Wed 15.1.2020 +0100", "%T.%f %a %d.%m.%Y %z", "2020-01-15 10:30:05"),
        ("10:30:60 15.1.2020", "%T %d.%m.%Y", None),
        ("1012020", "%d%m%Y", None),
        ("2020-01-02", "%Y-%d-%m", "2020-02-01"),
        ("2020-01-02 10:30", "%Y-%d-%m", None),
        ("2020-01-02", "%m/%d/%Y", "2020-01-02"),
        ("01/02/2020 10:30", "%m/%d/%Y", "2020-01-02 10:30"),
        ("13/02/2020", "%m/%d/%Y", None),
    ],
)
def test_date_parser_explicit_format_gives_expected_date(value, date_format, expected):
    options = DateOptions.from_config(ReaderOptions(date_format=date_format), "day")
    dates = DateParser("here", options).parse_dates(pa.array([value]), np.arange(1))
    assert dates.timestamps[0] == (expected and datetime.fromisoformat(expected))
    assert dates.statuses[0] == (DateParseStatus.OK if expected else DateParseStatus.INVALID)


@pytest.mark.parametrize(
    ("date_format", "message"),
    [
        ("DD/MM/YYYY", "must be a strptime format"),
        ("%d/%M/%Y", "must be a strptime format"),
        ({"day": "%Y-%m-%d %H:%m"}, "two directives for one field"),
        ("%Y-%W", "unsupported directive %W"),
        ("%Y-%m-%d %I:%M", "both %I and %p"),
    ],
)
def test_reader_options_invalid_date_format_is_rejected(date_format, message):
    with pytest.raises(ValidationError, match=message):
        ReaderOptions(date_format=date_format)


@settings(max_examples=200)
@given(st.sampled_from(FORMATS), TIMESTAMPS, st.integers(0, 20), st.text("0369-/: TZ+.", max_size=2))
def test_date_parser_result_is_independent_of_inferred_format(date_format, timestamp, typo_index, typo):
    valid_value = timestamp.strftime(date_format)
    value = (valid_value[:typo_index] + typo + valid_value[typo_index + 1 :]).strip()
    *_, actual = results = parse_dates([valid_value] * MIN_VALUES_TO_LEARN + [value])
    assert results[0] == (datetime.strptime(valid_value, date_format), DateParseStatus.OK)
    assert actual == parse_dates(["2 May 2020", value])[1]
    parser = DateParser("here", DateOptions("dmy"))
    for batch in ([valid_value] * MIN_VALUES_TO_LEARN, [valid_value, None, value]):
        last_batch_dates = parser.parse_dates(pa.array(batch), np.arange(len(batch)))
    assert (last_batch_dates.timestamps[2], last_batch_dates.statuses[2]) == actual


@settings(max_examples=100)
@given(
    st.sampled_from(["", "2020-01-02", "2020-01-02 12:13", "13/02/2020 ", "2 Jan "]),
    st.lists(st.sampled_from(TOKENS), min_size=1, max_size=6).map("".join),
)
@example("2020-01-02 12:13", "\n")
def test_date_parser_arbitrary_text_gives_contained_year_or_error_status(prefix, suffix):
    value = prefix + suffix
    ((timestamp, status),) = parse_dates([value])
    assert str(timestamp.year) in value if timestamp else status >= DateParseStatus.INVALID
    assert set(parse_dates([value] * MIN_VALUES_TO_LEARN)) == {(timestamp, status)}
