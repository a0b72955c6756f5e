# Each key is a `checkId`. Its value is [edits, expected violation count, expected denominator].
# The edits change the output of `write_valid_project`, as table > row index > field > value. `removed` deletes
# a table, and `dropped` deletes a column. If a check has a limit, one edited row is just within that limit.
table_cdmtable_death: [{death: removed}, 1, 1]
table_measurepersoncompleteness_drug_exposure:
  [{drug_exposure: {0: {person_id: 3}, 1: {person_id: 3}}}, 2, 10]
table_measureconditioneracompleteness_condition_era:
  - condition_era: {0: {person_id: 5}, 1: {person_id: 5}}
    condition_occurrence: {1: {condition_concept_id: 0}}
  - 1
  - 9
table_measureobservationperiodoverlap_observation_period:
  - observation_period:
      1: {person_id: 1, observation_period_start_date: 2020-03-13, observation_period_end_date: 2020-04-01}
      3: {person_id: 3, observation_period_start_date: 2020-03-14, observation_period_end_date: 2020-04-01}
      5: {person_id: 5}
  - 2
  - 7
field_cdmfield_measurement_range_low: [{measurement: {dropped: range_low}}, 1, 1]
field_isrequired_measurement_measurement_date:
  [{measurement: {0: {measurement_date: ""}, 4: {measurement_date: ""}}}, 2, 10]
field_cdmdatatype_drug_exposure_refills:
  [{drug_exposure: {0: {refills: two}, 1: {refills: 1.5}, 2: {refills: -3}}}, 2, 10]
field_cdmdatatype_person_person_id:
  [{person: {0: {person_id: 1.0}, 1: {person_id: inf}, 2: {person_id: 12345678901234567890123}}}, 3, 10]
field_cdmdatatype_measurement_measurement_date:
  [{measurement: {0: {measurement_date: 31/02/1800}, 1: {measurement_date: 2020-02-30}}}, 2, 10]
field_cdmdatatype_measurement_value_as_number:
  [{measurement: {0: {value_as_number: POS}, 1: {value_as_number: 1e-3}}}, 1, 10]
field_isprimarykey_condition_occurrence_condition_occurrence_id:
  [{condition_occurrence: {0: {condition_occurrence_id: 7}, 9: {condition_occurrence_id: 7}}}, 3, 10]
field_isforeignkey_measurement_person_id:
  [{measurement: {0: {person_id: 11}, 1: {person_id: 0}, 2: {person_id: ""}}}, 2, 10]
field_isforeignkey_condition_occurrence_visit_occurrence_id:
  [{visit_occurrence: {0: {visit_occurrence_id: 2000000000}}}, 1, 10]
field_isforeignkey_person_care_site_id: [{person: {3: {care_site_id: 1}}}, 1, 10]
field_isforeignkey_drug_exposure_drug_concept_id:
  [{drug_exposure: {0: {drug_concept_id: 999}, 1: {drug_concept_id: 4294967327}, 2: {drug_concept_id: 0}}}, 2, 10]
field_fkdomain_condition_occurrence_condition_concept_id:
  - condition_occurrence: {0: {condition_concept_id: 21}, 1: {condition_concept_id: 0}, 2: {condition_concept_id: 999}}
  - 1
  - 10
field_fkclass_drug_era_drug_concept_id:
  [{drug_era: {0: {drug_concept_id: 31}, 1: {drug_concept_id: 31}, 2: {drug_concept_id: 22}}}, 2, 10]
field_isstandardvalidconcept_drug_exposure_drug_concept_id:
  - drug_exposure: {0: {drug_concept_id: 40}, 1: {drug_concept_id: 13}, 2: {drug_concept_id: 0}, 3: {drug_concept_id: ""}}
  - 2
  - 9
field_measurevaluecompleteness_person_year_of_birth: [{person: {0: {year_of_birth: ""}}}, 1, 10]
field_standardconceptrecordcompleteness_measurement_unit_concept_id:
  - measurement: {0: {unit_concept_id: 0}, 1: {unit_concept_id: "", unit_source_value: g}, 2: {unit_concept_id: ""}}
  - 2
  - 9
field_sourceconceptrecordcompleteness_drug_exposure_drug_source_concept_id:
  [{drug_exposure: {0: {drug_source_concept_id: 0}, 1: {drug_source_concept_id: 31}}}, 1, 2]
field_sourcevaluecompleteness_condition_occurrence_condition_source_value:
  - condition_occurrence:
      0: {condition_concept_id: 0}
      1: {condition_concept_id: 0}
      2: {condition_concept_id: 0, condition_source_value: ""}
      3: {condition_source_value: C}
  - 2
  - 4
field_plausiblevaluelow_measurement_measurement_datetime:
  - measurement: {0: {measurement_datetime: 1949-12-31 23:59:59}, 1: {measurement_datetime: 1950-01-01 00:00:00}, 2: {measurement_datetime: ""}}
  - 1
  - 9
field_plausiblevaluehigh_drug_exposure_days_supply:
  [{drug_exposure: {0: {days_supply: 366}, 1: {days_supply: 365}}}, 1, 2]
field_plausiblevaluehigh_measurement_measurement_date:
  [{measurement: {0: {measurement_date: 2999-01-01}, 1: {measurement_date: $tomorrow}}}, 1, 10]
field_plausibletemporalafter_drug_exposure_drug_exposure_end_date:
  [{drug_exposure: {0: {drug_exposure_end_date: 2020-03-10}, 1: {drug_exposure_end_date: ""}}}, 1, 10]
field_plausibletemporalafter_measurement_measurement_date:
  - person: {0: {birth_datetime: ""}, 1: {birth_datetime: ""}}
    measurement: {0: {measurement_date: 1980-05-31}, 1: {measurement_date: 1980-06-01}, 2: {measurement_date: 1980-07-02}}
  - 2
  - 10
field_plausibleduringlife_drug_exposure_drug_exposure_start_date:
  - drug_exposure:
      7: {person_id: 10, drug_exposure_start_date: ""}
      8: {person_id: 10, drug_exposure_start_date: 2021-03-02}
      9: {drug_exposure_start_date: 2021-03-03}
  - 1
  - 3
field_withinvisitdates_condition_occurrence_condition_start_date:
  - condition_occurrence:
      0: {condition_start_date: 2020-03-02}
      1: {condition_start_date: 2020-03-03}
      2: {condition_start_date: 2020-03-17}
      3: {condition_start_date: 2020-03-18}
      4: {condition_start_date: 2000-01-01, visit_occurrence_id: ""}
  - 2
  - 9
field_plausibleafterbirth_measurement_measurement_date:
  - person: {1: {birth_datetime: "", day_of_birth: ""}, 2: {birth_datetime: ""}}
    measurement: {0: {measurement_date: 1980-06-30}, 1: {measurement_date: 1980-07-01}, 2: {measurement_date: 1980-07-02}}
  - 2
  - 10
field_plausiblebeforedeath_measurement_measurement_date:
  - measurement:
      0: {measurement_date: 2022-01-01}
      7: {person_id: 10, measurement_date: ""}
      8: {person_id: 10, measurement_date: 2021-03-02}
      9: {measurement_date: 2021-03-03}
  - 1
  - 2
field_plausiblestartbeforeend_condition_occurrence_condition_start_datetime:
  - condition_occurrence:
      0: {condition_end_datetime: 2020-03-09 23:00:00}
      1: {condition_start_datetime: 2020-03-10 12:00:00, condition_end_datetime: 2020-03-10 11:00:00}
  - 1
  - 2
concept_plausiblegender_condition_occurrence_condition_concept_id_26662:
  [{person: {5: {gender_concept_id: 8532}, 6: {gender_concept_id: 0}, 7: {gender_concept_id: ""}}}, 2, 5]
concept_plausiblegenderusedescendants_condition_occurrence_condition_concept_id_4095793,443343,4024004,4172857,444094,197810,4158481:
  [{condition_occurrence: {9: {condition_concept_id: 14}}}, 1, 6]
concept_plausibleunitconceptids_measurement_measurement_concept_id_3034426:
  [{measurement: {0: {unit_concept_id: 8554}, 1: {unit_concept_id: 0}, 2: {unit_concept_id: ""}}}, 1, 9]
