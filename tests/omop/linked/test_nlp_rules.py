"""The keys that Carrot Mapper exports for notes, their terms, and the records that are derived from those."""

import shutil

import pytest

from tests.support.linked_tables import (
    configure_hospital,
    count_content,
    make_nlp_rules,
    make_sources,
    read_paths,
    write_rows,
)
from tests.support.project import CliProject

FILES = ("people", "notes", "terms")
PEOPLE = ["p1,1980-01-01,,", "p2,1980-01-01,,"]
NOTE = "p1,2020-01-01,n1,letter"


def make_terms(*values):
    """Return a row of p1's note n1 for each `term,code,negated` in `values`."""
    return [f"p1,2020-01-01,n1,{value}" for value in values]


def run_terms(project, terms, rules=None, **item_keys):
    configure_hospital(project, FILES, rules=rules, **item_keys)
    write_rows(project, "d1", people=PEOPLE, notes=[NOTE], terms=terms)
    return project.run()


def read_links(project):
    """Return the term, its concept and the derived record's domain for each link from a term."""
    paths = ("fact_id_1.lexical_variant", "fact_id_1.note_nlp_concept_id", "domain_concept_id_2")
    links = read_paths(project, "fact_relationship", *paths)
    forward_links = [link for link in links if link[0]]
    assert len(links) == 2 * len(forward_links)
    return forward_links


def map_code_by_hand(rules, code, concept_id, **derived_from):
    """Add the rules that Carrot Mapper exports for a code that a user has mapped to a condition."""
    rules["note_nlp"]["terms.csv"]["concept_mappings"] = {
        "date": {"*": {}, "original_value": []},
        "code": {code: {"note_nlp_concept_id": [concept_id]}, "original_value": []},
    }
    block = {
        "person_id_mapping": {"source_field": "id", "dest_field": "person_id"},
        "date_mapping": {"source_field": "date", "dest_field": ["condition_start_datetime", "condition_end_datetime"]},
        "concept_mappings": {
            "code": {code: {"condition_concept_id": [concept_id]}, "original_value": ["condition_source_value"]}
        },
        "derived_from": {"table": "note_nlp", "exclude_values": {"negated": ["Yes"]}} | derived_from,
    }
    return rules | {"condition_occurrence": {"terms.csv": block}}


def test_mapper_export_gives_records_of_carrot_transform(project, shared_data):
    shutil.copytree(shared_data.parent / "cases/mapper-nlp-export", project.directory, dirs_exist_ok=True)
    project.configure(type_concept_id=0)
    project.run()
    expected = CliProject(project.directory)
    expected.output = project.directory / "expected"
    project.write("expected/person_ids.tsv", "SOURCE_SUBJECT\tTARGET_SUBJECT\n1\t1\n2\t2\n")
    assert count_content(project) == count_content(expected)


@pytest.mark.parametrize("format_level", [0, 1])
def test_code_lookup_derives_records_by_domain_unless_negated(project, format_level):
    terms = make_terms("both,CP,", "negated,C, YES ", "unit,U,no", "unknown,X,", "empty,,")
    run_terms(project, terms, format_level=format_level)
    paths = ("lexical_variant", "note_nlp_concept_id", "note_nlp_source_concept_id", "term_exists")
    assert read_paths(project, "note_nlp", *paths) == [
        ("both", "11", "14", "Y"),
        ("both", "12", "14", "Y"),
        ("negated", "11", "11", "N"),
        ("unit", "13", "13", "Y"),
        ("unknown", "0", "0", "Y"),
    ]
    assert read_links(project) == [("both", "11", "19"), ("both", "12", "10")]
    fields = ("condition_source_value", "condition_source_concept_id", "condition_end_date")
    assert project.read_values("condition_occurrence", *fields) == [("CP", "14", "2020-01-01")]
    assert project.read_table("observation") == []
    assert [(row["value"], row["count"]) for row in project.read_report("unmapped")] == [("X", "1")]


@pytest.mark.parametrize("has_lookup", [True, False])
def test_hand_mapped_code_precedes_code_lookup(project, has_lookup):
    rules = map_code_by_hand(make_nlp_rules(), "P", 11)
    if not has_lookup:
        del rules["note_nlp"]["terms.csv"]["code_lookup"]
    run_terms(project, make_terms("hand,P,", "negated,P,yes", "lookup,C,"), rules)
    assert read_links(project) == [("hand", "11", "19"), *([("lookup", "11", "19")] if has_lookup else [])]
    assert len(project.read_table("note_nlp")) == 2 + has_lookup
    assert project.read_table("procedure_occurrence") == []


def test_export_with_fixed_date_and_link_concepts_fills_those_fields(project):
    link = {"source_domain_concept_id": 71, "relationship_concept_id": 72, "reverse_relationship_concept_id": 73}
    rules = map_code_by_hand(make_nlp_rules(), "H", 11, fact_relationship=link | {"domain_concept_id": 74})
    block = rules["note_nlp"]["terms.csv"]
    block["date_mapping"]["dest_field"] = []
    block["constant_mappings"] = {"nlp_date": "2024-05-06", "nlp_datetime": "2024-05-06 00:00:00", "nlp_system": "S"}
    block["joined_mappings"] = {"term_modifiers": ["negated", "code"]}
    block["value_mappings"] = {"section_concept_id": {"source_field": "term", "values": {"a": 75}}}
    link["domain_concept_ids"] = {"condition_occurrence": 74, "procedure_occurrence": 76}
    block["code_lookup"]["derived_records"] |= {"type_concept_id": 32858, "fact_relationship": link}
    run_terms(project, make_terms("a,H,no", "b,P,"), rules)
    fields = ("nlp_date", "nlp_datetime", "nlp_system", "term_modifiers", "section_concept_id")
    assert [tuple(row[field] for field in fields) for row in project.read_table("note_nlp")] == [
        ("2024-05-06", "2024-05-06 00:00:00", "S", "negated=no, code=H", "75"),
        ("2024-05-06", "2024-05-06 00:00:00", "S", "code=P", ""),
    ]
    fields = ("procedure_date", "procedure_type_concept_id")
    assert project.read_values("procedure_occurrence", *fields) == [("2020-01-01", "32858")]
    assert sorted(" ".join(row.values()) for row in project.read_table("fact_relationship")) == [
        "71 1 74 1 72",
        "71 2 76 1 72",
        "74 1 71 1 73",
        "76 1 71 2 73",
    ]


def test_term_without_note_is_rejected_until_note_arrives(project):
    run_terms(project, ["p2,2020-01-01,n1,late,C,", "p1,2020-01-01,,none,C,"])
    assert [project.read_table(name) for name in ("note_nlp", "condition_occurrence", "fact_relationship")] == [[]] * 3
    assert [row for _, row, *_ in project.read_rejects()] == [2, 3]
    write_rows(project, "d2", notes=["p2,2020-01-01,n1,second"])
    project.run()
    assert read_links(project) == [("late", "11", "19")]
    assert read_paths(project, "note_nlp", "note_id.note_text") == ["second"]


def test_repeated_terms_with_new_one_keep_one_link_each(project):
    run_terms(project, make_terms("old,C,"))
    write_rows(project, "d2", terms=make_terms("new,C,", "old,C,"))
    project.run()
    assert read_links(project) == [("new", "11", "19"), ("old", "11", "19")]
    assert len(project.read_table("condition_occurrence")) == 2


def test_notes_with_one_key_are_all_published_until_later_dump_replaces_them(project):
    run_terms(project, make_terms("term,C,"))
    write_rows(project, "d2", notes=[f"p1,2020-01-01,n1,{text}" for text in "abc"])
    project.run()
    assert project.read_values("note", "note_text") == ["a", "b", "c"]
    assert {row["note_id"] for row in project.read_table("note_ids")} == {"1", "2", "3"}
    write_rows(project, "d3", notes=[f"p1,2020-01-01,n1,{text}" for text in "de"])
    project.run()
    assert project.read_values("note", "note_text") == ["d", "e"]
    assert read_paths(project, "note_nlp", "note_id.note_text") == ["d"]


@pytest.mark.parametrize("column", ["id", "patient"])
def test_terms_without_person_use_column_of_notes_or_config(project, column):
    rules, sources = map_code_by_hand(make_nlp_rules(), "U", 13), make_sources()
    del rules["condition_occurrence"], rules["note_nlp"]["terms.csv"]["code_lookup"]
    if column != "id":
        sources["terms.csv"] = {"note_nlp": {"field_mappings": {"person_id": column}}}
    configure_hospital(project, FILES, sources, rules)
    write_rows(project, "d1", people=PEOPLE, notes=[NOTE])
    project.write_dump("d1", terms=f"{column},date,note,term,code,negated\np1,2020-01-01,n1,unit,U,\n")
    project.run()
    assert read_paths(project, "note_nlp", "lexical_variant", "note_id.person_id") == [("unit", "p1")]


def test_tables_option_can_select_links_of_derived_records(project):
    run_terms(project, make_terms("both,CP,"), tables=["note", "note_nlp", "condition_occurrence", "fact_relationship"])
    assert read_links(project) == [("both", "11", "19")]
