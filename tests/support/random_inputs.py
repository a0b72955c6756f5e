"""Hypothesis strategies for rules and dumps. The value sets are small, so that values often collide."""

import csv
import io

from hypothesis import strategies as st

from tests.support.naive_mapper import FIELD_PREFIXES_BY_TABLE
from tests.support.project import count_records
from tests.support.rules import DATE_FIELDS, make_v1_rule, make_v2_rule

IDS = ["p1", "p1", "p2", "p2", "01", "1", " p3 ", "", "x" * 64]
VALID_DATES = ["2020-01-03", "2020-01-03 14:15:16", "2021-12-31T23:59:59", "02-Jan-1969", "20200103"]
CODES = ["A", "A ", "a", "B", "NA", "5", "7.25", "<3", "5 mg", 'say "x",\tor\ny', "é" * 60]
COLUMN_STRATEGIES = {
    "id": st.sampled_from(IDS),
    "sex": st.sampled_from(["F", "M", "m", ""]),
    "race": st.sampled_from(["W", "B", "?", ""]),
    "born": st.sampled_from([*VALID_DATES, *["1968-05-06"] * 5, "1900-01-01", "1753-01-01", ""]),
    "date": st.sampled_from([*VALID_DATES, *VALID_DATES, "1900-01-01", "9999-12-31", ""]),
    "end": st.sampled_from([*VALID_DATES, "1899-12-30", "2099-12-31", "", ""]),
    "days": st.sampled_from(["30", "1", "0", "-7", ""]),
    "x": st.sampled_from([*CODES, "", " A ", "5.0"]),
    "y": st.sampled_from([*CODES, "", "NULL"]),
}
FILES = ["a.csv", "b.csv", "c.csv"]
CONCEPTS = st.lists(st.integers(0, 4), min_size=1, max_size=2, unique=True)


@st.composite
def draw_source_rows(draw):
    """Draw the rows of one source file, possibly with duplicates, an invalid date or codes exported as floats."""
    rows = draw(st.lists(st.fixed_dictionaries(COLUMN_STRATEGIES), min_size=1, max_size=8))
    rows += draw(st.lists(st.sampled_from(rows), max_size=2))
    # At most one invalid date, so that the file as a whole is still accepted.
    if len(rows) > 3 and (column := draw(st.sampled_from([None, "born", "date", "end"]))):
        rows[1] = rows[1] | {column: "2020-02-30"}
    if draw(st.integers(0, 5)) == 0:
        rows = [row | {"y": draw(st.sampled_from(["5.0", "6.0", ""]))} for row in rows]
    return rows


@st.composite
def draw_dumps(draw):
    """Draw one to three dumps as `{file: rows}`. A later dump may repeat the rows of the first."""
    dumps = []
    for _ in range(draw(st.integers(1, 3))):
        dump = draw(st.dictionaries(st.sampled_from(FILES), draw_source_rows(), min_size=1))
        if dumps and draw(st.booleans()):
            dump |= {file: rows + dump.get(file, []) for file, rows in dumps[0].items()}
        dumps.append(dump)
    dumps[0].setdefault(FILES[0], draw(draw_source_rows()))
    return dumps


def _make_term_mapping_strategy(values):
    return st.dictionaries(st.sampled_from(values), CONCEPTS, min_size=1, max_size=4)


@st.composite
def draw_rules(draw):
    """Draw the `cdm` section of a v1 or v2 rules file for `FILES`."""
    is_v2, cdm = draw(st.booleans()), {}

    def add_rules(table, file, date, column, prefix, term_mapping):
        table_rules = cdm.setdefault(table, {})
        fields = (f"{prefix}_concept_id", f"{prefix}_source_concept_id")
        if is_v2:
            values = {value: dict.fromkeys(fields, ids) for value, ids in term_mapping.items()}
            rule = table_rules.setdefault(file, make_v2_rule(table, date))
            rule["concept_mappings"][column] = values | {"original_value": [f"{prefix}_source_value"]}
            if table == "drug_exposure" and draw(st.booleans()):
                rule["field_mappings"] = {"days_supply": "days"}
            return
        dates = {DATE_FIELDS[table]: date}
        if table in ("condition_occurrence", "drug_exposure") and draw(st.booleans()):
            dates[DATE_FIELDS[table].replace("start", "end")] = "end"
        if table == "drug_exposure" and draw(st.booleans()):
            dates["days_supply"] = "days"
        for value, ids in term_mapping.items():
            for concept_id in ids:
                mapping = (column, concept_id if value == "*" else {value: concept_id})
                copies = dates | {f"{prefix}_source_value": column}
                table_rules[f"rule {len(table_rules)}"] = make_v1_rule(file, **copies, **dict.fromkeys(fields, mapping))

    add_rules("person", FILES[0], "born", "sex", "gender", draw(_make_term_mapping_strategy(["F", "M"])))
    if draw(st.booleans()):
        file = draw(st.sampled_from(FILES[:2]))
        add_rules("person", file, "born", "race", "race", draw(_make_term_mapping_strategy(["W", "B"])))
    targets = st.tuples(st.sampled_from(list(FIELD_PREFIXES_BY_TABLE)), st.sampled_from(FILES), st.sampled_from("xy"))
    for table, file, column in draw(st.lists(targets, min_size=1, max_size=6, unique=True)):
        # Which of two causes on one day is the later is not defined.
        if table == "death" and "death" not in cdm:
            add_rules(table, file, "date", column, "cause", {"*": [1]})
        elif table != "death":
            add_rules(
                table,
                file,
                "date",
                column,
                FIELD_PREFIXES_BY_TABLE[table][0],
                draw(_make_term_mapping_strategy([*CODES, "*", "*"])),
            )
    return cdm


def format_csv(rows):
    """Return the rows from `draw_source_rows` as CSV text."""
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, list(COLUMN_STRATEGIES), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return buffer.getvalue()


def assert_tables_equal(project, expected_tables):
    """Assert that the published records equal `expected_tables` in any order, and that their ids are unique."""
    for table in ("person", "observation_period", *FIELD_PREFIXES_BY_TABLE):
        assert count_records(project.read_records(table)) == count_records(expected_tables[table]), table
        ids = [row.get(f"{table}_id") or row["person_id"] for row in project.read_table(table)]
        assert len(set(ids)) == len(ids), table
