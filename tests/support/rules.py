"""Builders of v1 and v2 rules, and the "clinic": two people and two conditions that most OMOP tests start from."""

DATE_FIELDS = {
    "person": "birth_datetime",
    "condition_occurrence": "condition_start_datetime",
    "drug_exposure": "drug_exposure_start_datetime",
    "measurement": "measurement_datetime",
    "observation": "observation_datetime",
    "visit_occurrence": "visit_start_datetime",
    "death": "death_datetime",
}
PEOPLE = "id,sex,born\np1,F,1980-01-02\np2,M,1975-06-07\n"
EVENTS = "id,date,code\np1,2020-01-03,A\np2,2020-02-04,B\n"


def make_v1_rule(source, **fields):
    """Return a v1 rule for the file `source`. Each field is a column name or `(column, term_mapping[, operations])`."""
    rule = {}
    for field, field_spec in ({"person_id": "id"} | fields).items():
        parts = (field_spec,) if isinstance(field_spec, str) else field_spec
        mapping_keys = ("source_field", "term_mapping", "operations")
        rule[field] = {"source_table": source, **dict(zip(mapping_keys, parts, strict=False))}
    return rule


def make_v2_rule(table, date, **columns):
    """Return a v2 rule for `table`, dated by the column `date`. `columns` are results of `make_v2_values`."""
    return {
        "person_id_mapping": {"source_field": "id", "dest_field": "person_id"},
        "date_mapping": {"source_field": date, "dest_field": [DATE_FIELDS[table]]},
        "concept_mappings": columns,
    }


def make_v2_values(prefix, concepts):
    """Return a column's v2 concept mappings. `concepts` maps source values to ids for `<prefix>_concept_id`."""
    values = {
        value: {f"{prefix}_concept_id": ids if isinstance(ids, list) else [ids]} for value, ids in concepts.items()
    }
    return values | {"original_value": [f"{prefix}_source_value"]}


def make_person_rules():
    """Return rules that map people.csv to `person`."""
    sex = make_v2_values("gender", {"F": 8532, "M": 8507})
    return {"person": {"people.csv": make_v2_rule("person", "born", sex=sex)}}


def make_clinic_rules(codes=None):
    """Return the person rules, and rules that map events.csv to conditions. `codes` maps codes to concept ids."""
    code = make_v2_values("condition", codes or {"A": 11, "B": 12})
    events = {"events.csv": make_v2_rule("condition_occurrence", "date", code=code)}
    return make_person_rules() | {"condition_occurrence": events}


def make_lab_rules():
    """Return the person rules, and rules that map each result in labs.csv to a measurement."""
    result = make_v2_values("measurement", {"*": 3000})
    labs = {"labs.csv": make_v2_rule("measurement", "date", result=result)}
    return make_person_rules() | {"measurement": labs}


def write_clinic(project, people=PEOPLE, events=EVENTS, codes=None, **item_keys):
    """Write the dump `d1`, the clinic rules and a config with `item_keys`, and return `project`."""
    project.write_dump("d1", people=people, events=events)
    project.write_rules(make_clinic_rules(codes))
    project.configure(**item_keys)
    return project


def make_visit_sources(**visit_keys):
    """Return a `sources` config that maps visits.csv to visits, and links conditions to them by `visit`."""
    visits = {
        "field_mappings": {"person_id": "id", "visit_start_date": "date"},
        "constant_mappings": {"visit_concept_id": 9202},
        "record_key": {"source_field": "visit"},
    }
    references = {"visit_occurrence_id": {"table": "visit_occurrence", "source_field": "visit"}}
    return {
        "visits.csv": {"visit_occurrence": visits | visit_keys},
        "events.csv": {"condition_occurrence": {"references": references}},
    }


def make_events_in_year(year):
    """Return `EVENTS` with its dates moved to `year`."""
    return EVENTS.replace("2020", str(year))
