"""Every code of the real ICD-10 vocabulary, against an independent lookup in SQL."""

import duckdb

from tests.support.lookup_project import make_events, make_lookup, make_rows

EXPECTED_EVENTS_SQL = """
WITH links AS (
    SELECT concept_id_1 AS source_id, relationship_id, target.concept_id AS target_id, target.domain_id
    FROM concept_relationship JOIN concept target ON target.concept_id = concept_id_2
    WHERE concept_relationship.invalid_reason IS NULL AND target.invalid_reason IS NULL
        AND target.standard_concept = 'S'
)
SELECT DISTINCT
    unnest([concept_code, replace(concept_code, '.', '')]),
    CASE coalesce(main.domain_id, 'Condition')
        WHEN 'Condition' THEN 'condition_occurrence' WHEN 'Procedure' THEN 'procedure_occurrence'
        WHEN 'Drug' THEN 'drug_exposure' WHEN 'Device' THEN 'device_exposure'
        WHEN 'Measurement' THEN 'measurement' WHEN 'Specimen' THEN 'specimen' ELSE 'observation'
    END AS table_name,
    coalesce(main.target_id, '0'),
    concept_id,
    CASE WHEN table_name IN ('measurement', 'observation') THEN coalesce(answer.target_id, '') ELSE '' END
FROM concept
LEFT JOIN links main ON main.source_id = concept_id AND main.relationship_id = 'Maps to'
LEFT JOIN links answer ON answer.source_id = concept_id AND answer.relationship_id = 'Maps to value'
WHERE vocabulary_id = 'ICD10'
"""


def test_events_all_icd10_codes_with_and_without_dots_match_sql(project, shared_data):
    directory = shared_data / "icd10/athena"
    with duckdb.connect() as connection:
        for name in ("concept", "concept_relationship"):
            path = str(directory / f"{name.upper()}.csv")
            connection.read_csv(path, sep="\t", quotechar="", all_varchar=True).to_table(name)
        expected = sorted(connection.sql(EXPECTED_EVENTS_SQL).fetchall())
    assert len({source_concept_id for *_, source_concept_id, _ in expected}) == 16_638

    events = make_events(make_lookup(vocabulary_id="ICD10"), default_table="condition_occurrence")
    codes = make_rows(*sorted({code for code, *_ in expected}))
    project.map_codes(codes, {"events": events}, vocabulary=str(directory))

    fields = ("source_value", "table", "concept_id", "source_concept_id", "value_as_concept_id")
    assert project.read_events(*fields) == expected
    assert project.read_unmapped() == [(code, "1") for code, _, concept_id, *_ in expected if concept_id == "0"]
