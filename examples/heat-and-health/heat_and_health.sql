-- One row for each diagnosis, with that day's maximum temperature at the patient's ZIP code on that date.
CREATE OR REPLACE TABLE silver_diagnosis_heat AS
WITH diagnosis_addresses AS (
    SELECT
        diagnosis.condition_occurrence_id,
        diagnosis.person_id,
        diagnosis.condition_concept_id,
        diagnosis.condition_start_date,
        homes.zip,
        row_number() OVER (
            PARTITION BY diagnosis.condition_occurrence_id
            ORDER BY homes.living_there_since DESC, homes.zip
        ) AS recency_rank
    FROM omop.condition_occurrence AS diagnosis
    JOIN omop.person_ids AS ids ON ids.target_subject = diagnosis.person_id
    LEFT JOIN homes
        ON homes.patient_id = ids.source_subject
        AND homes.living_there_since <= diagnosis.condition_start_date
)
SELECT
    condition_occurrence_id,
    person_id,
    condition_concept_id,
    condition_start_date,
    daily_highs.tmmx - 273.15 AS high_in_c
FROM diagnosis_addresses
LEFT JOIN daily_highs ON daily_highs.zcta = zip AND daily_highs.date = condition_start_date
WHERE recency_rank = 1;

-- One row for each 5-degree range. Diagnoses with no ZIP code or no temperature have a null from_degrees_c.
CREATE OR REPLACE TABLE gold_asthma_by_heat AS
SELECT
    CAST(floor(high_in_c / 5) * 5 AS integer) AS from_degrees_c,
    count(*) AS diagnoses,
    count(*) FILTER (WHERE condition_concept_id = 317009) AS of_asthma
FROM silver_diagnosis_heat
GROUP BY 1
ORDER BY 1;
