"""Inference of date and number formats, for any row order, batch size and partition into byte ranges."""

import pickle
import random
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from carrot.config.reader_options import ReaderOptions
from carrot.errors import InputError
from carrot.extract.parsers.format_inference import MAX_SAMPLE_SIZE, DecimalMarkEvidence
from carrot.extract.parsers.numbers import NumberParser
from carrot.omop.mapping.format_inference import InferredSettings, ValueParsers
from tests.support import naive_parsers

PARTITIONS = st.tuples(st.integers(0, 999), st.integers(1, 3), st.integers(1, 3))
YEARS = st.sampled_from([2023, 2024])
AMBIGUOUS_DATES = st.builds("{:02}/{:02}/{}".format, st.integers(1, 12), st.integers(1, 12), YEARS)
DAY_FIRST_DATES = st.builds("{}/{:02}/{}".format, st.integers(13, 31), st.integers(1, 12), YEARS)
MONTH_FIRST_DATES = st.builds("{1}/{0}/{2}".format, st.integers(13, 31), st.integers(1, 12), YEARS)
DIGITS = st.integers(1, 999)
NUMBER_TEMPLATES = ["{},{:03}", "{}.{:03}", "{},5", "{}.5", "{},{:03}.5", "{}.{:03},5", "{}"]


def parse_column(values, parse_batch, partition, **options):
    """Shuffle `values`, parse them in ranges of batches as mapping does, and restore the order."""
    seed, range_count, batch_count = partition
    indices = np.array(random.Random(seed).sample(range(len(values)), len(values)), np.intp)
    arguments, inferences = (Path("in.csv"), ReaderOptions(**options)), InferredSettings()
    while inferences:
        merged_parsers, results = ValueParsers(*arguments, inferences), {}
        for range_indices in np.array_split(indices, range_count):
            parsers = ValueParsers(*arguments, inferences)
            for row_indices in filter(len, np.array_split(range_indices, batch_count)):
                batch = pa.array([values[row_index] for row_index in row_indices], pa.string())
                results |= zip(row_indices, parse_batch(parsers, batch, row_indices), strict=True)
            merged_parsers.merge_evidence(pickle.loads(pickle.dumps(parsers)))
        inferences = merged_parsers.infer_settings(lambda: iter(()))
    return [results[index] for index in range(len(values))]


def parse_dates(values, partition=(0, 1, 1), **options):
    def parse_batch(parsers, batch, row_indices):
        return parsers.date_parsers["day"].parse_dates(batch, row_indices).timestamps

    return parse_column(values, parse_batch, partition, **options)


def parse_numbers(values, partition=(0, 1, 1), **options):
    def parse_batch(parsers, batch, row_indices):
        parser = parsers.create_number_parser(("measurement", "value_as_number"), False)
        return map(Decimal, parser.parse_numbers(pl.Series(batch), lambda mask: "in.csv").text)

    return parse_column(values, parse_batch, partition, **options)


def assert_matches_naive(parse, parse_naively, values, partition, config_key):
    try:
        expected = parse_naively(values)
    except naive_parsers.AmbiguousColumnError:
        with pytest.raises(InputError, match=config_key):
            parse(values, partition)
    else:
        assert parse(values, partition) == expected


@settings(max_examples=60)
@given(
    st.lists(AMBIGUOUS_DATES, min_size=1, max_size=12),
    st.lists(DAY_FIRST_DATES, max_size=3)
    | st.lists(MONTH_FIRST_DATES, max_size=3)
    | st.lists(DAY_FIRST_DATES | MONTH_FIRST_DATES, max_size=4),
    # With many copies, the faster parsers for learned formats are used.
    st.sampled_from([1, 200]),
    PARTITIONS,
)
@example([f"{month:02}/01/2024" for month in range(1, 13)], ["13/01/2024"], 200, (0, 2, 2))
@example([f"{month:02}/01/2024" for month in range(1, 6)], ["01/13/2024"], 200, (0, 3, 1))
@example([f"{month:02}/01/2024" for month in range(1, 7)], ["01/13/2024"], 1, (0, 3, 1))
def test_date_order_any_partition_matches_naive(ambiguous_dates, conclusive_dates, copy_count, partition):
    values = ambiguous_dates * copy_count + conclusive_dates * random.Random(partition[0]).choice([1, copy_count])
    assert_matches_naive(parse_dates, naive_parsers.parse_date_column, values, partition, "`date_order`")


@settings(max_examples=40)
@given(
    st.lists(st.dates(date(1900, 1, 1), date(2099, 1, 1)), min_size=1, max_size=8),
    st.sampled_from(["dmy", "mdy"]),
    PARTITIONS,
)
def test_compact_dates_any_partition_match_separated_dates(dates, order, partition):
    values = [day.strftime(naive_parsers.DATE_FORMATS[order]) for day in dates]

    def parse_compact(values, partition, **options):
        return parse_dates([value.replace("/", "") for value in values], partition, **options)

    assert_matches_naive(parse_compact, naive_parsers.parse_date_column, values, partition, "`date_order`")
    assert [value.date() for value in parse_compact(values, partition, date_order=order)] == dates


def test_compact_dates_mistyped_year_first_date_is_not_read_as_year_last():
    assert parse_dates(["20120119"] * 200 + ["20121901"])[-2:] == [datetime(2012, 1, 19), None]


@settings(max_examples=30)
@given(
    st.lists(st.datetimes(datetime(2001, 1, 1), datetime(2099, 1, 1)), min_size=1, max_size=6),
    st.sampled_from(["%d-%b-%y", "%y%m%d", "%m/%d/%y %I:%M %p", "%y-%d-%m", "%d %B %y at %Hh"]),
    st.integers(2001, 2098),
    PARTITIONS,
)
def test_two_digit_years_with_format_match_naive(timestamps, date_format, max_year, partition):
    values = [timestamp.strftime(date_format) for timestamp in timestamps]
    parsed_dates = [naive_parsers.parse_date(value, date_format) for value in values]
    expected = [day.replace(year=naive_parsers.expand_year(day.year % 100, max_year)) for day in parsed_dates]
    options = {"date_format": date_format, "max_two_digit_year": max_year}
    assert parse_dates(values, partition, **options) == expected


@pytest.mark.parametrize(
    ("value", "options"),
    [
        ("15-JAN-20", {}),
        ("15-JAN-20", {"date_format": "%d-%b-%y"}),
        ("Wed 15/01/20", {"date_order": "dmy"}),
        ("20-01-15", {"max_two_digit_year": 2030}),
        ("750614", {"max_two_digit_year": 2030, "date_order": "dmy"}),
    ],
)
def test_two_digit_years_missing_setting_error_names_both_keys(value, options):
    with pytest.raises(InputError, match=r"column 'day'.*`date_format`.*`max_two_digit_year`"):
        parse_dates([value], **options)


@settings(max_examples=30)
@given(
    st.lists(st.dates(date(1999, 12, 30), date(2000, 1, 2)), min_size=1, max_size=8),
    st.lists(st.sampled_from(["%Y-%m-%d", "%Y%m%d", "%d-%b-%Y", "%d/%m/%Y", "%A, %B %d, %Y"]), min_size=2, max_size=2),
    PARTITIONS,
)
def test_na_values_date_matches_any_format(dates, formats, partition):
    values = [day.strftime(formats[0]) for day in dates]
    options = {"na_values": [dates[0].strftime(formats[1])], "date_order": "dmy"}
    expected = [None if day == dates[0] else datetime(*day.timetuple()[:3]) for day in dates]
    assert parse_dates(values, partition, **options) == expected


@st.composite
def generate_number_column(draw):
    templates = draw(st.lists(st.sampled_from(NUMBER_TEMPLATES), min_size=1, max_size=3))
    return [
        value
        for template in templates
        for value in draw(st.lists(st.builds(template.format, DIGITS, DIGITS), min_size=1))
    ]


@settings(max_examples=100)
@given(generate_number_column(), PARTITIONS)
@example([f"{number},000" for number in range(1, 301)] + ["1,2"], (0, 2, 2))
@example(["1.025", "1.030", "1.035", "1.040", "1,2"], (0, 3, 2))
@example(["1.025", "1.030", "1.035", "1.040", "1.045", "1,2"], (0, 3, 2))
def test_decimal_mark_any_partition_matches_naive(values, partition):
    parse_naively = naive_parsers.parse_number_column
    assert_matches_naive(parse_numbers, parse_naively, values, partition, "`decimal_mark`")


@pytest.mark.parametrize("partition", [(0, 1, 1), (1, 3, 3)])
@pytest.mark.parametrize(("conclusive_count", "is_inferred"), [(9_000, True), (6_000, False)])
def test_decimal_mark_more_numbers_than_sample_keeps_threshold(conclusive_count, is_inferred, partition):
    values = [f"{number // 1000},{number % 1000:03}" for number in range(1_000, 31_000)]
    values += [f"{number}.5" for number in range(conclusive_count)]
    if is_inferred:
        assert parse_numbers(values, partition)[0] == 1000
    else:
        with pytest.raises(InputError, match="`decimal_mark`"):
            parse_numbers(values, partition)


def test_decimal_mark_evidence_many_distinct_numbers_has_bounded_size():
    evidence = DecimalMarkEvidence()
    values = pl.Series([f"{number},5" for number in range(3 * MAX_SAMPLE_SIZE)])
    NumberParser(evidence).parse_numbers(values, lambda mask: "in.csv")
    assert len(evidence.sample) == MAX_SAMPLE_SIZE


@settings(max_examples=40)
@given(
    st.lists(
        st.builds(
            "{}{}{}".format,
            st.sampled_from(["28", "5.2", "0.5"]),
            st.sampled_from(["", " "]),
            st.sampled_from(["mg", "%", "mmol/L", "x 28", "/80", "+", "mg/5 mL", "µg a day"]),
        )
        | st.just("7"),
        min_size=1,
    ),
    PARTITIONS,
)
def test_units_any_partition_match_naive(values, partition):
    def parse_batch(parsers, batch, row_indices):
        parser = parsers.create_number_parser(("drug_exposure", "quantity"), False)
        numbers = parser.parse_numbers(pl.Series(batch), lambda mask: "in.csv")
        units = [None] * len(row_indices) if numbers.units is None else numbers.units
        return [number and (number, unit) for number, unit in zip(numbers.text, units, strict=True)]

    assert parse_column(values, parse_batch, partition) == list(map(naive_parsers.split_unit, values))
