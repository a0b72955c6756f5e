"""`events`: the table of each record, its neutral fields and its value."""

import polars as pl
import pytest

from tests.support.lookup_project import USAGI_HEADER, LookupCliProject, make_events, make_lookup, make_rows

START, END = "2020-01-03 10:30:00", "2020-01-05 08:00:00"
CODES = ("condition", "drug", "procedure", "device", "measurement", "observation", "specimen")
VALUE_EVENTS = {"events": make_events(field_mappings={"value_source_value": "value"})}


@pytest.fixture(scope="module", params=["5.3", "5.4", "5.5"])
def routed_project(request, tmp_path_factory):
    project = LookupCliProject(tmp_path_factory.mktemp("routed"))
    events = make_events(
        field_mappings={"end_datetime": "end", "quantity": "amount", "value_source_value": "value"},
        lookups={"unit_concept_id": make_lookup("unit", "UCUM")},
        constant_mappings={"type_concept_id": 121},
    )
    rows = "".join(f"p1,{START},{code},{END},2,7.5,mg\n" for code in CODES)
    project.cdm_version = request.param
    project.log = project.map_codes(
        f"id,date,code,end,amount,value,unit\n{rows}", {"events": events}, cdm_version=request.param
    )
    return project


def make_date_fields(prefix, timestamp):
    return {f"{prefix}_date": timestamp[:10], f"{prefix}_datetime": timestamp}


UNIT = {"unit_concept_id": "91", "unit_source_value": "mg"}
SOURCE_UNIT = {"unit_source_concept_id": "1041"}
VALUE = {"value_source_value": "7.5"}


@pytest.mark.parametrize(
    ("table", "concept_id", "source_concept_id", "fields", "fields_since_5_4", "fields_since_5_5"),
    [
        (
            *("condition_occurrence", "11", "1001"),
            make_date_fields("condition_start", START) | make_date_fields("condition_end", END),
            *({}, {}),
        ),
        (
            *("drug_exposure", "21", "1002"),
            make_date_fields("drug_exposure_start", START)
            | make_date_fields("drug_exposure_end", END)
            | {"quantity": "2"},
            *({}, {}),
        ),
        (
            *("procedure_occurrence", "31", "1003"),
            make_date_fields("procedure", START) | {"quantity": "2"},
            *(make_date_fields("procedure_end", END), {}),
        ),
        (
            *("device_exposure", "41", "1004"),
            make_date_fields("device_exposure_start", START)
            | make_date_fields("device_exposure_end", END)
            | {"quantity": "2"},
            *(UNIT | SOURCE_UNIT, {}),
        ),
        (
            *("measurement", "51", "1005"),
            make_date_fields("measurement", START) | UNIT | VALUE | {"value_as_number": "7.5"},
            *(SOURCE_UNIT, {}),
        ),
        (
            *("observation", "61", "1006"),
            make_date_fields("observation", START) | UNIT | {"value_as_number": "7.5"},
            *(VALUE, SOURCE_UNIT),
        ),
        ("specimen", "71", "", make_date_fields("specimen", START) | UNIT | {"quantity": "2"}, {}, {}),
    ],
)
def test_events_each_domain_fills_fields_of_its_table(
    routed_project, table, concept_id, source_concept_id, fields, fields_since_5_4, fields_since_5_5
):
    stem, version = table.partition("_")[0], routed_project.cdm_version
    expected = fields | (fields_since_5_4 if version >= "5.4" else {}) | (fields_since_5_5 if version >= "5.5" else {})
    expected |= {"person_id": "p1", f"{stem}_concept_id": concept_id, f"{stem}_type_concept_id": "121"}
    expected |= {f"{stem}_source_value": stem, f"{stem}_source_concept_id": source_concept_id}
    assert routed_project.read_records(table) == [{name: value for name, value in expected.items() if value}]


def test_events_value_with_no_field_is_counted_and_reported(routed_project):
    # From condition to specimen. CDM 5.3 also lacks a procedure's end and a device's unit.
    expected_count = 3 + 2 + 2 + 1 + 2 + 2 + 2 + (2 if routed_project.cdm_version == "5.3" else 0)
    assert routed_project.sum_summary("values_without_field") == expected_count
    assert "column 'end': values that measurement has no field for" in routed_project.log


def test_events_column_that_another_field_holds_is_not_counted_as_lost(project):
    events = make_events(field_mappings={"end_date": "end", "verbatim_end_date": "end"})
    project.map_codes(
        make_rows("condition,2020-02-01", "observation,2020-02-01", columns="code,end"), {"events": events}
    )
    assert project.sum_summary("values_without_field") == 1


def test_events_targets_and_values_each_produce_record(project):
    project.map_codes(make_rows("two conditions", "two domains", "history", "answer"))
    assert project.read_events("source_value", "table", "concept_id", "source_concept_id", "value_as_concept_id") == [
        ("answer", "observation", "81", "1008", ""),
        ("history", "observation", "61", "1061", "11"),
        ("history", "observation", "61", "1061", "12"),
        ("two conditions", "condition_occurrence", "11", "1009", ""),
        ("two conditions", "condition_occurrence", "12", "1009", ""),
        ("two domains", "condition_occurrence", "11", "1010", ""),
        ("two domains", "procedure_occurrence", "31", "1010", ""),
    ]
    assert project.sum_summary("records_with_concept") == 7
    assert not project.read_table("drug_exposure")


@pytest.mark.parametrize(
    ("keys", "table"), [({}, "observation"), ({"default_table": "drug_exposure"}, "drug_exposure")]
)
def test_events_code_with_no_target_gets_concept_zero_in_default_table(project, keys, table):
    codes = make_rows("no target", "other", " other ", "Condition", "", "NULL", "NA")
    project.map_codes(codes, {"events": make_events(**keys)})
    assert project.read_events("source_value", "table", "concept_id", "source_concept_id") == [
        ("Condition", table, "0", "0"),
        ("no target", table, "0", "1011"),
        *[("other", table, "0", "0")] * 2,
    ]
    assert project.sum_summary("rows_unmatched") == 3
    assert project.read_unmapped("value", "count", "hint") == [
        ("Condition", "1", "differs only by case from a code in the vocabulary Local"),
        ("NA", "1", "counts as empty until a rule maps it"),
        ("no target", "1", "its Local concept maps to no standard concept"),
        ("other", "2", "not in the vocabulary Local"),
    ]


def test_events_list_maps_each_code_column_with_date_of_its_block(project):
    blocks = [
        make_events(make_lookup(vocabulary_id="NDC")),
        make_events(make_lookup(vocabulary_id="NDC"), field_mappings={"start_datetime": "earlier"}),
        make_events(make_lookup("second"), field_mappings={"quantity": "amount"}),
    ]
    rows = make_rows("11111222233,2010-01-01,drug,3", "other,2010-01-01,,4", columns="code,earlier,second,amount")
    project.map_codes(rows, {"events": blocks})
    assert project.read_values("drug_exposure", "drug_exposure_start_date", "drug_concept_id", "quantity") == [
        ("2010-01-01", "21", ""),
        ("2020-01-03", "21", "3"),
        ("2020-01-03", "22", ""),
    ]
    assert project.read_unmapped() == [("other", "1")]


def test_events_source_value_from_another_column_is_not_a_result(project):
    events = make_events(field_mappings={"source_value": "local"})
    project.map_codes(make_rows("measurement,50912", columns="code,local"), {"events": events})
    assert project.read_events("source_value", "value_as_number") == [("50912", "")]


@pytest.mark.parametrize("format_level", [0, 1, 2])
def test_events_value_is_number_or_text_at_each_format_level(project, format_level):
    values = ("5.2", "<5", "-1e3", "positive", "12 Oak", "120/80", "NA")
    rows = (f"{code},{value}" for code in ("measurement", "observation") for value in values)
    log = project.map_codes(make_rows(*rows, columns="code,value"), VALUE_EVENTS, format_level=format_level)
    assert project.read_values("measurement", "value_source_value", "value_as_number", "operator_concept_id") == [
        ("", "", ""),
        ("-1e3", "-1e3", ""),
        ("12 Oak", "", ""),
        ("120/80", "", ""),
        ("5.2", "5.2", ""),
        ("<5", "5", "4171756"),
        ("positive", "", ""),
    ]
    assert project.read_values("observation", "value_as_number", "value_as_string") == [
        *(("", text) for text in ("", "12 Oak", "120/80", "<5", "positive")),
        *((number, "") for number in ("-1e3", "5.2")),
    ]
    assert project.sum_summary("values_unreadable") == 0 and "WARNING" not in log
    assert project.read_events("unit_source_value") == [("",)] * 14


def test_events_decimal_comma_applies_to_values_but_not_to_concept_map(project):
    project.write("map.csv", f"{USAGI_HEADER}dose,,APPROVED,51,,MAPS_TO\ndose,,APPROVED,81,1.125,MAPS_TO_NUMBER\n")
    events = make_events(make_lookup(concept_map="map.csv"), field_mappings={"value_source_value": "value"})
    rows = ('measurement,"5,2"', "measurement,1.234", 'observation,"1,250"', "dose,", 'dose,"7,5"')
    project.map_codes(make_rows(*rows, columns="code,value"), {"events": events})
    assert project.read_events("value_source_value", "value_as_number") == [
        ("", "1.125"),
        ("1,250", "1.250"),
        ("1.234", "1234"),
        ("5,2", "5.2"),
        ("7,5", "7.5"),
    ]


def test_events_typed_parquet_gives_codes_and_numbers(project):
    columns = {"id": ["p1"] * 3, "date": ["2020-01-03"] * 3, "code": [51.0, 61.0, None], "value": [1.234, 5.0, 1.0]}
    frame = pl.DataFrame(columns).with_columns(pl.col("date").str.to_date())
    frame.write_parquet(project.directory / "dumps/d1/codes.parquet")
    events = make_events(make_lookup(vocabulary_id="Standard"), field_mappings={"value_source_value": "value"})
    project.configure_blocks({"events": events}, decimal_mark=",")
    project.run()
    assert project.read_events("concept_id", "value_as_number", "value_as_string") == [
        ("51", "1.234", ""),
        ("61", "5", ""),
    ]


def test_events_answer_lookup_ignores_numbers(project):
    events = make_events(
        field_mappings={"value_source_value": "value"}, lookups={"value_as_concept_id": make_lookup("value")}
    )
    rows = (f"measurement,{value}" for value in ("answer", "other", "5.5", "≤3", '"1,234.5"', ""))
    project.map_codes(make_rows(*rows, columns="code,value"), {"events": events})
    assert project.read_events("value_source_value", "value_as_number", "value_as_concept_id") == [
        ("", "", ""),
        ("1,234.5", "1234.5", ""),
        ("5.5", "5.5", ""),
        ("answer", "", "81"),
        ("other", "", "0"),
        ("≤3", "3", ""),
    ]
    assert project.read_unmapped() == [("other", "1")]


def test_events_mapped_value_source_value_does_not_copy_raw_value(project):
    events = make_events(value_mappings={"value_source_value": {"source_field": "value", "values": {"1": "yes"}}})
    project.map_codes(make_rows("observation,1", columns="code,value"), {"events": events})
    assert project.read_events("value_source_value", "value_as_number", "value_as_string") == [("yes", "", "")]


def test_events_unmapped_detail_is_counted_once_for_each_row_that_uses_it(project):
    events = make_events(
        lookups={"type_concept_id": make_lookup("type", "Standard"), "unit_concept_id": make_lookup("unit", "UCUM")},
        value_mappings={"stop_reason": {"source_field": "code", "values": {"drug": "finished"}}},
    )
    rows = ("two domains,chart,stone", "measurement,121,stone", "history,,stone")
    project.map_codes(make_rows(*rows, columns="code,type,unit"), {"events": events})
    assert project.read_unmapped() == [("chart", "1"), ("stone", "2")]
    assert project.read_events("concept_id", "type_concept_id", "unit_concept_id") == [
        ("11", "0", ""),
        ("31", "0", ""),
        ("51", "121", "0"),
        *[("61", "32817", "0")] * 2,
    ]


@pytest.mark.parametrize("chunk_rows", [None, 1])
def test_events_warnings_of_one_row_have_same_order_in_any_chunks(project, chunk_rows):
    lookups = {"route_concept_id": make_lookup("route", concept_map="map.csv")}
    events = make_events(field_mappings={"end_date": "end"}, lookups=lookups)
    project.write("map.csv", "source_code,target_concept_id\nboth,998\nboth,999\n")
    codes = make_rows("drug,,both", "drug,soon,both", columns="code,end,route")
    project.map_codes(codes, {"events": events}, number_of_rows_per_chunk=chunk_rows)
    warnings = [(row, column) for _, row, column, _ in project.read_row_warnings()]
    assert warnings == [(2, "route"), (3, "end"), (3, "route")]


def test_events_number_in_free_text_does_not_decide_decimal_mark(project):
    rows = ("observation,1.234", 'observation,"3,5 times a week"')
    project.map_codes(make_rows(*rows, columns="code,value"), VALUE_EVENTS)
    assert project.read_events("value_as_number", "value_as_string") == [("", "3,5 times a week"), ("1.234", "")]


def test_events_mapped_value_with_no_field_is_counted(project):
    project.write("map.csv", f"{USAGI_HEADER}line,,APPROVED,11,,MAPS_TO\nline,,APPROVED,81,,MAPS_TO_VALUE\n")
    project.map_codes(make_rows("line", "condition"), {"events": make_events(make_lookup(concept_map="map.csv"))})
    assert project.sum_summary("values_without_field") == 1
