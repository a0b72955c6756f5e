-- Builds the tables of examples/synthea/config.yml in DuckDB, as the baseline of `benchmarks.whole_etl`.
-- It does no row accounting, and its ids are not stable between runs.
SET preserve_insertion_order = false;
ATTACH 'vocabulary.duckdb' AS vocabulary (READ_ONLY);

-- People, places and providers

CREATE TABLE patients AS
SELECT Id, BIRTHDATE, DEATHDATE, RACE, ETHNICITY, GENDER,
    left(ADDRESS, 50) AS address_1, CITY AS city, postal_code AS state, ZIP AS zip, left(COUNTY, 20) AS county
FROM read_csv('dumps/synthea/patients.csv', types = {Id: 'UUID', ZIP: 'VARCHAR', DEATHDATE: 'DATE'}) p
LEFT JOIN 'us_states.csv' s ON s.name = p.STATE;

CREATE TABLE organizations AS
SELECT Id, NAME,
    left(ADDRESS, 50) AS address_1, CITY AS city, STATE AS state, replace(ZIP, '-', '') AS zip,
    NULL::VARCHAR AS county
FROM read_csv('dumps/synthea/organizations.csv', types = {Id: 'UUID', ZIP: 'VARCHAR'});

CREATE TABLE providers AS
SELECT Id, ORGANIZATION, NAME, GENDER, SPECIALITY
FROM read_csv('dumps/synthea/providers.csv', types = {Id: 'UUID', ORGANIZATION: 'UUID'});

CREATE TABLE locations AS
SELECT address_1, city, state, zip, county FROM patients
UNION SELECT address_1, city, state, zip, county FROM organizations;

CREATE MACRO gender_concept(gender) AS CASE gender WHEN 'M' THEN 8507 WHEN 'F' THEN 8532 ELSE 0 END;

COPY (
    SELECT rowid + 1 AS location_id, address_1, NULL AS address_2, city, state, zip, county,
        NULL AS location_source_value, NULL AS country_concept_id, NULL AS country_source_value,
        NULL AS latitude, NULL AS longitude
    FROM locations
) TO 'duckdb/location.tsv' (DELIMITER '\t');

COPY (
    SELECT o.rowid + 1 AS care_site_id, NAME AS care_site_name, NULL AS place_of_service_concept_id,
        l.rowid + 1 AS location_id, Id AS care_site_source_value, NULL AS place_of_service_source_value
    FROM organizations o
    LEFT JOIN locations l ON (o.address_1, o.city, o.state, o.zip, o.county)
        IS NOT DISTINCT FROM (l.address_1, l.city, l.state, l.zip, l.county)
) TO 'duckdb/care_site.tsv' (DELIMITER '\t');

COPY (
    SELECT p.rowid + 1 AS provider_id, p.NAME AS provider_name, NULL AS npi, NULL AS dea, NULL AS specialty_concept_id,
        o.rowid + 1 AS care_site_id, NULL AS year_of_birth, gender_concept(GENDER) AS gender_concept_id,
        p.Id AS provider_source_value, left(SPECIALITY, 50) AS specialty_source_value,
        NULL AS specialty_source_concept_id, GENDER AS gender_source_value, NULL AS gender_source_concept_id
    FROM providers p LEFT JOIN organizations o ON o.Id = p.ORGANIZATION
) TO 'duckdb/provider.tsv' (DELIMITER '\t');

COPY (
    SELECT p.rowid + 1 AS person_id, gender_concept(GENDER) AS gender_concept_id, year(BIRTHDATE) AS year_of_birth,
        month(BIRTHDATE) AS month_of_birth, day(BIRTHDATE) AS day_of_birth, BIRTHDATE::TIMESTAMP AS birth_datetime,
        CASE RACE WHEN 'white' THEN 8527 WHEN 'black' THEN 8516 WHEN 'asian' THEN 8515 ELSE 0 END AS race_concept_id,
        CASE ETHNICITY WHEN 'hispanic' THEN 38003563 WHEN 'nonhispanic' THEN 38003564 ELSE 0 END AS ethnicity_concept_id,
        l.rowid + 1 AS location_id, NULL AS provider_id, NULL AS care_site_id, Id AS person_source_value,
        GENDER AS gender_source_value, NULL AS gender_source_concept_id, RACE AS race_source_value,
        NULL AS race_source_concept_id, ETHNICITY AS ethnicity_source_value, NULL AS ethnicity_source_concept_id
    FROM patients p
    LEFT JOIN locations l ON (p.address_1, p.city, p.state, p.zip, p.county)
        IS NOT DISTINCT FROM (l.address_1, l.city, l.state, l.zip, l.county)
) TO 'duckdb/person.tsv' (DELIMITER '\t');

CREATE TABLE payer_periods AS
SELECT p.rowid + 1 AS person_id, START_YEAR::DATE AS start_date, coalesce(END_YEAR, START_YEAR)::DATE AS end_date, PAYER
FROM read_csv('dumps/synthea/payer_transitions.csv',
    types = {PATIENT: 'UUID', PAYER: 'UUID', START_YEAR: 'TIMESTAMP', END_YEAR: 'TIMESTAMP'})
JOIN patients p ON p.Id = PATIENT;

COPY (
    SELECT t.rowid + 1 AS payer_plan_period_id, person_id, start_date AS payer_plan_period_start_date,
        end_date AS payer_plan_period_end_date, NULL AS payer_concept_id, PAYER AS payer_source_value,
        NULL AS payer_source_concept_id, NULL AS plan_concept_id, NULL AS plan_source_value,
        NULL AS plan_source_concept_id, NULL AS sponsor_concept_id, NULL AS sponsor_source_value,
        NULL AS sponsor_source_concept_id, NULL AS family_source_value, NULL AS stop_reason_concept_id,
        NULL AS stop_reason_source_value, NULL AS stop_reason_source_concept_id
    FROM payer_periods t
) TO 'duckdb/payer_plan_period.tsv' (DELIMITER '\t');

-- Visits. Each encounter is one visit and one visit detail, which share an id.

CREATE TABLE visits AS
SELECT e.Id, p.rowid + 1 AS person_id, START AS start_time, STOP AS end_time, ENCOUNTERCLASS AS class,
    CASE WHEN class IN ('ambulatory', 'wellness', 'outpatient') THEN 9202
        WHEN class IN ('emergency', 'urgentcare') THEN 9203 WHEN class = 'inpatient' THEN 9201
        WHEN class = 'home' THEN 581476 WHEN class = 'hospice' THEN 8546 WHEN class = 'snf' THEN 8863
        WHEN class = 'virtual' THEN 722455 ELSE 0 END AS concept_id,
    d.rowid + 1 AS provider_id, o.rowid + 1 AS care_site_id, TOTAL_CLAIM_COST, PAYER_COVERAGE,
    CASE WHEN CODE = '308646001' THEN REASONCODE END AS cause_of_death
FROM read_csv('dumps/synthea/encounters.csv', types = {
    Id: 'UUID', PATIENT: 'UUID', PROVIDER: 'UUID', ORGANIZATION: 'UUID', START: 'TIMESTAMP', STOP: 'TIMESTAMP',
    CODE: 'VARCHAR', REASONCODE: 'VARCHAR', TOTAL_CLAIM_COST: 'DECIMAL(12,2)', PAYER_COVERAGE: 'DECIMAL(12,2)'}) e
JOIN patients p ON p.Id = e.PATIENT
LEFT JOIN providers d ON d.Id = e.PROVIDER
LEFT JOIN organizations o ON o.Id = e.ORGANIZATION;

COPY (
    SELECT rowid + 1 AS visit_occurrence_id, person_id, concept_id AS visit_concept_id,
        start_time::DATE AS visit_start_date, start_time AS visit_start_datetime,
        coalesce(end_time, start_time)::DATE AS visit_end_date, end_time AS visit_end_datetime,
        32827 AS visit_type_concept_id, provider_id, care_site_id, class AS visit_source_value,
        NULL AS visit_source_concept_id, NULL AS admitted_from_concept_id, NULL AS admitted_from_source_value,
        NULL AS discharged_to_concept_id, NULL AS discharged_to_source_value, NULL AS preceding_visit_occurrence_id
    FROM visits
) TO 'duckdb/visit_occurrence.tsv' (DELIMITER '\t');

COPY (
    SELECT rowid + 1 AS visit_detail_id, person_id, concept_id AS visit_detail_concept_id,
        start_time::DATE AS visit_detail_start_date, start_time AS visit_detail_start_datetime,
        coalesce(end_time, start_time)::DATE AS visit_detail_end_date, end_time AS visit_detail_end_datetime,
        32827 AS visit_detail_type_concept_id, provider_id, NULL AS care_site_id, class AS visit_detail_source_value,
        NULL AS visit_detail_source_concept_id, NULL AS admitted_from_concept_id, NULL AS admitted_from_source_value,
        NULL AS discharged_to_source_value, NULL AS discharged_to_concept_id, NULL AS preceding_visit_detail_id,
        NULL AS parent_visit_detail_id, rowid + 1 AS visit_occurrence_id
    FROM visits
) TO 'duckdb/visit_detail.tsv' (DELIMITER '\t');

-- Clinical events: stage all files in one table, resolve its distinct codes, and route each row by domain.

CREATE TYPE domain AS ENUM ('Condition', 'Drug', 'Procedure', 'Device', 'Measurement', 'Observation');
CREATE MACRO read_events(name) AS TABLE FROM read_csv('dumps/synthea/' || name || '.csv', all_varchar = true);

CREATE TABLE source_events AS
SELECT p.rowid + 1 AS person_id, v.rowid + 1 AS visit_id, e.* EXCLUDE (PATIENT, ENCOUNTER)
FROM (
    SELECT PATIENT, ENCOUNTER, CODE AS code, 'SNOMED' AS vocabulary_id, 'Condition'::domain AS default_domain,
        START::TIMESTAMP AS start_time, STOP::TIMESTAMP AS end_time
    FROM read_events('conditions')
    UNION ALL BY NAME
    SELECT PATIENT, ENCOUNTER, CODE AS code, if(SYSTEM = 'RxNorm', NULL, 'SNOMED') AS vocabulary_id,
        'Observation'::domain AS default_domain, START::TIMESTAMP AS start_time, STOP::TIMESTAMP AS end_time,
        CASE WHEN SYSTEM = 'RxNorm' THEN CODE END AS allergen
    FROM read_events('allergies')
    UNION ALL BY NAME
    SELECT PATIENT, ENCOUNTER, CODE AS code, 'SNOMED' AS vocabulary_id, 'Device'::domain AS default_domain,
        START::TIMESTAMP AS start_time, STOP::TIMESTAMP AS end_time, UDI AS udi
    FROM read_events('devices')
    UNION ALL BY NAME
    SELECT PATIENT, ENCOUNTER, CODE AS code, 'SNOMED' AS vocabulary_id, 'Procedure'::domain AS default_domain,
        START::TIMESTAMP AS start_time, STOP::TIMESTAMP AS end_time, BASE_COST::DECIMAL(12, 2) AS total_cost
    FROM read_events('procedures')
    UNION ALL BY NAME
    SELECT PATIENT, ENCOUNTER, CODE AS code, 'RxNorm' AS vocabulary_id, 'Drug'::domain AS default_domain,
        START::TIMESTAMP AS start_time, STOP::TIMESTAMP AS end_time, 32838 AS type_concept_id,
        BASE_COST::DECIMAL(12, 2) AS total_cost, PAYER_COVERAGE::DECIMAL(12, 2) AS paid_by_payer
    FROM read_events('medications')
    UNION ALL BY NAME
    SELECT PATIENT, ENCOUNTER, CODE AS code, 'CVX' AS vocabulary_id, 'Drug'::domain AS default_domain,
        DATE::TIMESTAMP AS start_time
    FROM read_events('immunizations')
    UNION ALL BY NAME
    SELECT PATIENT, ENCOUNTER, CODE AS code, 'LOINC' AS vocabulary_id, 'Observation'::domain AS default_domain,
        DATE::TIMESTAMP AS start_time, VALUE AS value, UNITS AS unit
    FROM read_events('observations')
) e
JOIN patients p ON p.Id = e.PATIENT::UUID
LEFT JOIN visits v ON v.Id = e.ENCOUNTER::UUID;

CREATE TABLE source_concepts AS
SELECT vocabulary_id, concept_code, concept_id
FROM vocabulary.concept
SEMI JOIN (
    SELECT DISTINCT vocabulary_id, code AS concept_code FROM source_events
    UNION SELECT DISTINCT 'UCUM', unit FROM source_events
    UNION SELECT DISTINCT 'RxNorm', allergen FROM source_events
    UNION SELECT DISTINCT 'SNOMED', cause_of_death FROM visits
) USING (vocabulary_id, concept_code);

CREATE TABLE relationships AS
SELECT concept_id_1, relationship_id, t.concept_id,
    coalesce(try_cast(t.domain_id AS domain), 'Observation'::domain) AS domain
FROM vocabulary.concept_relationship r
SEMI JOIN source_concepts s ON s.concept_id = r.concept_id_1
JOIN vocabulary.concept t ON t.concept_id = r.concept_id_2
WHERE relationship_id IN ('Maps to', 'Maps to value') AND r.invalid_reason IS NULL
    AND t.standard_concept = 'S' AND t.invalid_reason IS NULL;

CREATE TABLE code_map AS
SELECT vocabulary_id, concept_code AS code, s.concept_id AS source_concept_id, t.concept_id, t.domain,
    v.concept_id AS value_as_concept_id,
    row_number() OVER (PARTITION BY s.concept_id ORDER BY t.domain, t.concept_id) = 1 AS is_first
FROM source_concepts s
LEFT JOIN relationships t ON t.concept_id_1 = s.concept_id AND t.relationship_id = 'Maps to'
LEFT JOIN relationships v ON v.concept_id_1 = s.concept_id AND v.relationship_id = 'Maps to value';

CREATE TABLE events AS
SELECT e.* EXCLUDE (vocabulary_id, default_domain), coalesce(m.domain, default_domain) AS domain,
    coalesce(m.concept_id, 0) AS concept_id, coalesce(m.source_concept_id, 0) AS source_concept_id,
    m.value_as_concept_id, coalesce(m.is_first, true) AS is_first, try_cast(value AS DOUBLE) AS value_as_number,
    CASE WHEN unit = '{score}' THEN 44777566 WHEN unit = 'U/L' THEN 8645
        WHEN unit IS NOT NULL THEN coalesce(u.concept_id, 0) END AS unit_concept_id,
    CASE WHEN unit IS NOT NULL THEN coalesce(u.source_concept_id, 0) END AS unit_source_concept_id
FROM source_events e
LEFT JOIN code_map m USING (vocabulary_id, code)
LEFT JOIN (FROM code_map WHERE vocabulary_id = 'UCUM' AND is_first) u ON u.code = e.unit;

DROP TABLE source_events;

COPY (
    SELECT rowid + 1 AS condition_occurrence_id, person_id, concept_id AS condition_concept_id,
        start_time::DATE AS condition_start_date, start_time AS condition_start_datetime,
        end_time::DATE AS condition_end_date, end_time AS condition_end_datetime,
        coalesce(type_concept_id, 32827) AS condition_type_concept_id, NULL AS condition_status_concept_id,
        NULL AS stop_reason, NULL AS provider_id, visit_id AS visit_occurrence_id, visit_id AS visit_detail_id,
        code AS condition_source_value, source_concept_id AS condition_source_concept_id,
        NULL AS condition_status_source_value
    FROM events WHERE domain = 'Condition'
) TO 'duckdb/condition_occurrence.tsv' (DELIMITER '\t');

COPY (
    SELECT rowid + 1 AS drug_exposure_id, person_id, concept_id AS drug_concept_id,
        start_time::DATE AS drug_exposure_start_date, start_time AS drug_exposure_start_datetime,
        coalesce(end_time, start_time)::DATE AS drug_exposure_end_date, end_time AS drug_exposure_end_datetime,
        end_time::DATE AS verbatim_end_date, coalesce(type_concept_id, 32827) AS drug_type_concept_id,
        NULL AS stop_reason, NULL AS refills, NULL AS quantity, NULL AS days_supply, NULL AS sig,
        NULL AS route_concept_id, NULL AS lot_number, NULL AS provider_id, visit_id AS visit_occurrence_id,
        visit_id AS visit_detail_id, code AS drug_source_value, source_concept_id AS drug_source_concept_id,
        NULL AS route_source_value, NULL AS dose_unit_source_value
    FROM events WHERE domain = 'Drug'
) TO 'duckdb/drug_exposure.tsv' (DELIMITER '\t');

COPY (
    SELECT rowid + 1 AS procedure_occurrence_id, person_id, concept_id AS procedure_concept_id,
        start_time::DATE AS procedure_date, start_time AS procedure_datetime, end_time::DATE AS procedure_end_date,
        end_time AS procedure_end_datetime, coalesce(type_concept_id, 32827) AS procedure_type_concept_id,
        NULL AS modifier_concept_id, NULL AS quantity, NULL AS provider_id, visit_id AS visit_occurrence_id,
        visit_id AS visit_detail_id, code AS procedure_source_value, source_concept_id AS procedure_source_concept_id,
        NULL AS modifier_source_value
    FROM events WHERE domain = 'Procedure'
) TO 'duckdb/procedure_occurrence.tsv' (DELIMITER '\t');

COPY (
    SELECT rowid + 1 AS device_exposure_id, person_id, concept_id AS device_concept_id,
        start_time::DATE AS device_exposure_start_date, start_time AS device_exposure_start_datetime,
        end_time::DATE AS device_exposure_end_date, end_time AS device_exposure_end_datetime,
        coalesce(type_concept_id, 32827) AS device_type_concept_id, udi AS unique_device_id, NULL AS production_id,
        NULL AS quantity, NULL AS provider_id, visit_id AS visit_occurrence_id, visit_id AS visit_detail_id,
        code AS device_source_value, source_concept_id AS device_source_concept_id, unit_concept_id,
        unit AS unit_source_value, unit_source_concept_id
    FROM events WHERE domain = 'Device'
) TO 'duckdb/device_exposure.tsv' (DELIMITER '\t');

COPY (
    SELECT rowid + 1 AS measurement_id, person_id, concept_id AS measurement_concept_id,
        start_time::DATE AS measurement_date, start_time AS measurement_datetime, NULL AS measurement_time,
        coalesce(type_concept_id, 32827) AS measurement_type_concept_id, NULL AS operator_concept_id, value_as_number,
        value_as_concept_id, unit_concept_id, NULL AS range_low, NULL AS range_high, NULL AS provider_id,
        visit_id AS visit_occurrence_id, visit_id AS visit_detail_id, code AS measurement_source_value,
        source_concept_id AS measurement_source_concept_id, unit AS unit_source_value, unit_source_concept_id,
        left(value, 50) AS value_source_value, NULL AS measurement_event_id, NULL AS meas_event_field_concept_id
    FROM events WHERE domain = 'Measurement'
) TO 'duckdb/measurement.tsv' (DELIMITER '\t');

COPY (
    SELECT e.rowid + 1 AS observation_id, person_id, if(allergen IS NULL, concept_id, 439224) AS observation_concept_id,
        start_time::DATE AS observation_date, start_time AS observation_datetime,
        coalesce(type_concept_id, 32817) AS observation_type_concept_id, value_as_number,
        CASE WHEN value_as_number IS NULL THEN left(value, 60) END AS value_as_string,
        coalesce(drug_id, value_as_concept_id) AS value_as_concept_id, NULL AS qualifier_concept_id,
        unit_concept_id, NULL AS provider_id, visit_id AS visit_occurrence_id,
        visit_id AS visit_detail_id, code AS observation_source_value,
        if(allergen IS NULL, source_concept_id, NULL) AS observation_source_concept_id, unit AS unit_source_value,
        NULL AS qualifier_source_value, coalesce(allergen, left(value, 50)) AS value_source_value,
        NULL AS observation_event_id, NULL AS obs_event_field_concept_id
    FROM events e
    LEFT JOIN (
        SELECT code AS allergen, concept_id AS drug_id FROM code_map WHERE vocabulary_id = 'RxNorm' AND is_first
    ) USING (allergen)
    WHERE domain = 'Observation'
) TO 'duckdb/observation.tsv' (DELIMITER '\t');

COPY (
    SELECT p.rowid + 1 AS person_id, DEATHDATE AS death_date, NULL AS death_datetime, 32817 AS death_type_concept_id,
        if(cause_of_death IS NULL, NULL, coalesce(m.concept_id, 0)) AS cause_concept_id,
        cause_of_death AS cause_source_value,
        if(cause_of_death IS NULL, NULL, coalesce(m.source_concept_id, 0)) AS cause_source_concept_id
    FROM patients p
    LEFT JOIN (FROM visits WHERE cause_of_death IS NOT NULL) v ON v.person_id = p.rowid + 1
    LEFT JOIN (FROM code_map WHERE vocabulary_id = 'SNOMED' AND is_first) m ON m.code = cause_of_death
    WHERE DEATHDATE IS NOT NULL
) TO 'duckdb/death.tsv' (DELIMITER '\t');

COPY (
    SELECT cost_id, cost_event_id, cost_domain_id, 32814 AS cost_type_concept_id, 44818668 AS currency_concept_id,
        NULL AS total_charge, total_cost, NULL AS total_paid, paid_by_payer, NULL AS paid_by_patient,
        NULL AS paid_patient_copay, NULL AS paid_patient_coinsurance, NULL AS paid_patient_deductible,
        NULL AS paid_by_primary, NULL AS paid_ingredient_cost, NULL AS paid_dispensing_fee,
        NULL AS payer_plan_period_id, NULL AS amount_allowed, NULL AS revenue_code_concept_id,
        NULL AS revenue_code_source_value, NULL AS drg_concept_id, NULL AS drg_source_value
    FROM (
        SELECT 2 * rowid + 1, rowid + 1, 'Visit', TOTAL_CLAIM_COST, PAYER_COVERAGE FROM visits
        UNION ALL
        SELECT 2 * rowid + 2, rowid + 1, domain::VARCHAR, total_cost, paid_by_payer
        FROM events WHERE total_cost IS NOT NULL AND is_first
    ) costs (cost_id, cost_event_id, cost_domain_id, total_cost, paid_by_payer)
) TO 'duckdb/cost.tsv' (DELIMITER '\t');

-- Derived tables

COPY (
    SELECT person_id AS observation_period_id, person_id, min(first_day) AS observation_period_start_date,
        max(greatest(first_day, last_day)) AS observation_period_end_date, 32827 AS period_type_concept_id
    FROM (
        SELECT person_id, start_time::DATE, end_time::DATE FROM visits
        UNION ALL
        SELECT person_id, start_time::DATE, CASE WHEN domain NOT IN ('Measurement', 'Observation') THEN end_time::DATE END
        FROM events
        UNION ALL SELECT person_id, start_date, end_date FROM payer_periods
        UNION ALL SELECT rowid + 1, DEATHDATE, NULL FROM patients WHERE DEATHDATE IS NOT NULL
    ) days (person_id, first_day, last_day)
    GROUP BY person_id
) TO 'duckdb/observation_period.tsv' (DELIMITER '\t');

CREATE MACRO merge_eras(spans) AS TABLE
SELECT person_id, concept_id, min(first_day) AS first_day, max(last_day) AS last_day, count(*) AS record_count,
    coalesce(sum(gap) FILTER (gap BETWEEN 1 AND 30), 0)::INTEGER AS gap_days
FROM (
    SELECT *, count(*) FILTER (gap > 30) OVER (PARTITION BY person_id, concept_id ORDER BY first_day) AS era
    FROM (
        SELECT *, first_day - max(last_day) OVER (
            PARTITION BY person_id, concept_id ORDER BY first_day ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING
        ) AS gap
        FROM query_table(spans)
    )
)
GROUP BY person_id, concept_id, era;

CREATE VIEW condition_spans AS
SELECT person_id, concept_id, start_time::DATE AS first_day, coalesce(end_time::DATE, first_day + 1) AS last_day
FROM events WHERE domain = 'Condition' AND concept_id <> 0;

CREATE TABLE ingredients AS
SELECT descendant_concept_id AS drug_id, ancestor_concept_id AS concept_id
FROM vocabulary.concept_ancestor a
SEMI JOIN code_map m ON m.concept_id = a.descendant_concept_id
JOIN vocabulary.concept c ON c.concept_id = a.ancestor_concept_id
WHERE c.concept_class_id = 'Ingredient' AND c.standard_concept = 'S';

CREATE VIEW drug_spans AS
SELECT person_id, i.concept_id, start_time::DATE AS first_day, coalesce(end_time, start_time)::DATE AS last_day
FROM events e JOIN ingredients i ON i.drug_id = e.concept_id WHERE domain = 'Drug';

COPY (
    SELECT row_number() OVER () AS condition_era_id, person_id, concept_id AS condition_concept_id,
        first_day AS condition_era_start_date, last_day AS condition_era_end_date,
        record_count AS condition_occurrence_count
    FROM merge_eras('condition_spans')
) TO 'duckdb/condition_era.tsv' (DELIMITER '\t');

COPY (
    SELECT row_number() OVER () AS drug_era_id, person_id, concept_id AS drug_concept_id,
        first_day AS drug_era_start_date, last_day AS drug_era_end_date, record_count AS drug_exposure_count, gap_days
    FROM merge_eras('drug_spans')
) TO 'duckdb/drug_era.tsv' (DELIMITER '\t');
