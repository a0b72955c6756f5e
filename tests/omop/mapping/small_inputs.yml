# Small inputs and their expected results, keyed by case name. Every scalar is loaded as a string.
#
# Input keys
#   files           The files of the dump. people.csv has p1 and p2 unless the case defines it. A file whose
#                   name ends in .gz, .parquet or .xlsx is converted from the CSV text.
#   file_encoding   The encoding in which `files` are written.
#   previous_files  The files of an earlier run.
#   rules           `clinic` (events.csv: code A is 11, B is 12), `labs` (labs.csv: any result is 3000),
#                   or rules by CDM table, which are added to the rules for people.csv.
#   options         Config keys of the `transform.data` item.
#   each            The case runs once for each of these values, which is substituted for $each.
# Expectation keys
#   status          The exit status, 0 by default. A first run that fails must publish nothing.
#   messages        Substrings of the log.
#   tables          Table > field > its values in row order. `person_id` is the source id.
#   totals          Column sums of summary.tsv.
#   rejects         Rows of rejects.tsv, none by default.
#   unmapped        Rows of unmapped.tsv.

# Births

birth date complete fills all fields:
  each: ["1968-11-09 00:00:00", 1968-11-09, 9 Nov 1968]
  files: {people.csv: "id,sex,born\np1,F,$each\n"}
  tables:
    person:
      year_of_birth: [1968]
      month_of_birth: [11]
      day_of_birth: [9]
      birth_datetime: ["1968-11-09 00:00:00"]

birth date partial fills only its components:
  files: {people.csv: "id,sex,born\np1,F,1962\np2,M,1962-04\np3,F,Apr 1962\np4,M,1962.0\n"}
  tables:
    person:
      year_of_birth: [1962, 1962, 1962, 1962]
      month_of_birth: ["", 4, 4, ""]
      day_of_birth: ["", "", "", ""]
      birth_datetime: ["", "", "", ""]

age empty is rejected and not read as zero:
  each: ["", " ", NA]
  files: {people.csv: "id,sex,age\np1,F,40\np2,F,$each\np3,F,0\n"}
  rules: &age_rules
    person:
      aged:
        person_id: &people_person_id {source_table: people.csv, source_field: id}
        birth_datetime:
          {source_table: people.csv, source_field: age, operations: [get_datetime_from_age]}
        gender_concept_id: {source_table: people.csv, source_field: sex, term_mapping: {F: 8532}}
  options: {age_reference_date: 2024-03-01}
  tables: {person: {person_id: [p1, p3], year_of_birth: [1984, 2024]}}
  rejects: [[people.csv, 3, age, "unknown person: no usable birth year"]]

age without reference date is config error:
  files: {people.csv: "id,sex,age\np1,F,40\n"}
  rules: *age_rules
  status: 2
  messages: [age_reference_date]

birth month out of range is empty and counted:
  files: {people.csv: "id,year,month\np1,1980,13\np2,1980,12\n"}
  rules:
    person:
      parts:
        person_id: *people_person_id
        year_of_birth: {source_table: people.csv, source_field: year}
        month_of_birth: {source_table: people.csv, source_field: month}
  tables: {person: {month_of_birth: ["", 12]}}
  totals: {values_unreadable: 1}

# Dates

datetime keeps local time as written:
  each:
    - "2019-08-31T22:40:05"
    - "2019-08-31 10:40:05 PM"
    - "2019-08-31T22:40:05-07:00"
    - "2019-08-31T22:40:05.750+1300"
    - "2019-08-31T22:40:05Z"
  files: &date_files {events.csv: "id,date,code\np1,$each,A\n"}
  tables:
    condition_occurrence:
      condition_start_date: [2019-08-31]
      condition_start_datetime: ["2019-08-31 22:40:05"]

date in any supported format is parsed:
  each: [04-MAR-2018, 4 March 2018, 20180304, 2018/03/04]
  files: *date_files
  tables: {condition_occurrence: {condition_start_date: [2018-03-04]}}

date invalid rejects only its row:
  each: [2021-02-29, 2021-04-31, 2021-13-01, "2021-12-31 23:59:60"]
  files: {events.csv: "id,date,code\np1,$each,A\np2,2021-02-28,B\n"}
  tables: {condition_occurrence: {person_id: [p2]}}
  rejects: [[events.csv, 2, date, bad date]]

date order day first is inferred from later row:
  each: [1, auto]
  files: {events.csv: "id,date,code\np1,3/4/2018,A\np1,5/4/2018,A\np1,19/4/2018,A\n"}
  options: {number_of_rows_per_chunk: $each}
  tables: {condition_occurrence: {condition_start_date: [2018-04-03, 2018-04-05, 2018-04-19]}}

date order month first is inferred from later row:
  each: [1, auto]
  files: {events.csv: "id,date,code\np1,3/4/2018,A\np1,5/4/2018,A\np1,4/19/2018,A\n"}
  options: {number_of_rows_per_chunk: $each}
  tables: {condition_occurrence: {condition_start_date: [2018-03-04, 2018-05-04, 2018-04-19]}}

date order month first is inferred from other column:
  files: {events.csv: "id,date,code,entered\np1,03/04/2018,A,05/19/2018\n"}
  tables: {condition_occurrence: {condition_start_date: [2018-03-04]}}

date order day first is inferred from other column:
  files: {events.csv: "id,date,code,entered\np1,03/04/2018,A,19/05/2018\n"}
  tables: {condition_occurrence: {condition_start_date: [2018-04-03]}}

date order ambiguous fails:
  each: [",", "05/06/2018,", "19/05/2018,05/19/2018"]
  files: {events.csv: "id,date,code,entered,signed\np1,03/04/2018,A,$each\n"}
  status: 1
  messages: ["events.csv, column 'date'", date_order]

date order option resolves ambiguity:
  files: {events.csv: "id,date,code\np1,03/04/2018,A\n"}
  options: {date_order: dmy}
  tables: {condition_occurrence: {condition_start_date: [2018-04-03]}}

date order conflicting in one column fails:
  files: {events.csv: "id,date,code\np1,19/04/2018,A\np1,04/19/2018,A\n"}
  status: 1
  messages: ["events.csv, column 'date'", both date orders]

two-digit years without options fail:
  each: [19/04/18, 19-Apr-18, "4/19/18 09:30"]
  files: *date_files
  status: 1
  messages: ["events.csv, column 'date'", two-digit years]

two-digit years with per-file reader options are parsed:
  files: {events.csv: "id,date,code\np1,15-JAN-30,A\np1,15-JAN-99,A\n"}
  options: {sources: {events.csv: {reader: {date_format: "%d-%b-%y", max_two_digit_year: 2030}}}}
  tables: {condition_occurrence: {condition_start_date: [2030-01-15, 1999-01-15]}}

date order with single outlier as evidence fails:
  each: ["", 19/05/2018]
  files:
    events.csv: |
      id,date,code,exported
      p1,02/01/2018,A,$each
      p1,03/01/2018,A,$each
      p1,04/01/2018,A,$each
      p1,05/01/2018,A,$each
      p1,06/01/2018,A,$each
      p1,07/01/2018,A,$each
      p1,08/01/2018,A,$each
      p1,09/01/2018,A,$each
      p1,10/01/2018,A,$each
      p1,13/01/2018,A,$each
  status: 1
  messages: ["events.csv, column 'date', row 2", 1 of 10, date_order]

date order of compact dates is inferred:
  files: {events.csv: "id,date,code\np1,03042018,A\np1,04192018,A\n"}
  tables: {condition_occurrence: {condition_start_date: [2018-03-04, 2018-04-19]}}

birth date of six digits is year and month:
  files: {people.csv: "id,sex,born\np1,F,197506\n"}
  tables: {person: {year_of_birth: [1975], month_of_birth: [6], day_of_birth: [""]}}

birth year shifted into the future is kept:
  files: {people.csv: "id,sex,born\np1,F,2128\n"}
  tables: {person: {year_of_birth: [2128], month_of_birth: [""]}}

date in na_values is empty in any format:
  each: [01/01/2001, 1 Jan 2001, "2001-01-01 00:00:00"]
  files: {events.csv: "id,date,code\np1,$each,A\np2,2020-01-03,A\n"}
  options: {na_values: [2001-01-01]}
  tables: {condition_occurrence: {person_id: [p2]}}
  rejects: [[events.csv, 2, date, no date]]

date as spreadsheet serial number fails:
  each: [43209, 43209.25]
  files: *date_files
  status: 1
  messages: ["events.csv, column 'date'", serial numbers]

date column mostly unreadable fails:
  files: {events.csv: "id,date,code\np1,soon,A\np1,later,A\np1,2020-01-01,A\n"}
  status: 1
  messages: [events.csv, "column 'date'", 2 of 3 rows are unreadable]

start date mapped before end date fills both:
  files: &date_range_files {events.csv: "id,date,end\np1,2017-06-01,2017-06-08\n"}
  rules:
    condition_occurrence:
      stay:
        person_id: &events_person_id {source_table: events.csv, source_field: id}
        condition_start_datetime: &start_date {source_table: events.csv, source_field: date}
        condition_end_datetime: &end_date {source_table: events.csv, source_field: end}
        condition_concept_id: &constant_concept {source_table: events.csv, source_field: date, term_mapping: 11}
  tables: &date_range_tables
    condition_occurrence: {condition_start_date: [2017-06-01], condition_end_date: [2017-06-08]}
    observation_period: {observation_period_end_date: [2017-06-08]}

start date mapped after end date fills both:
  files: *date_range_files
  rules:
    condition_occurrence:
      stay:
        person_id: *events_person_id
        condition_end_datetime: *end_date
        condition_start_datetime: *start_date
        condition_concept_id: *constant_concept
  tables: *date_range_tables

# Values

empty value under v2 wildcard rule is unmatched:
  each: ["", "  ", NA, "#N/A"]
  files: &result_files {labs.csv: "id,date,result\np1,2020-01-03,$each\n"}
  rules: labs
  tables: {measurement: {person_id: []}}
  totals: {rows_unmatched: 1}

empty value under v1 whole-column rule is unmatched:
  files: {events.csv: "id,date,code\np1,2020-01-03,\np2,2020-01-03,x\n"}
  rules:
    condition_occurrence:
      any:
        person_id: *events_person_id
        condition_start_datetime: *start_date
        condition_concept_id: {source_table: events.csv, source_field: code, term_mapping: 11}
  tables: {condition_occurrence: {person_id: [p2]}}

number with comparison prefix sets operator:
  files:
    labs.csv: |
      id,date,result
      p1,2020-01-03,<3
      p1,2020-01-03,<= 0.2
      p1,2020-01-03,>90
      p1,2020-01-03,>=6.25
      p1,2020-01-03,0.50
  rules: labs
  tables:
    measurement:
      measurement_source_value: ["<3", "<= 0.2", ">90", ">=6.25", 0.50]
      value_as_number: [3, 0.2, 90, 6.25, 0.50]
      operator_concept_id: [4171756, 4171754, 4172704, 4171755, ""]

non-numeric result keeps record:
  each: [NEG, 3-5, inf]
  files: *result_files
  rules: labs
  messages: ["column 'result': values that value_as_number cannot hold"]
  tables: {measurement: {measurement_source_value: [$each], value_as_number: [""]}}
  totals: {values_unreadable: 1}

decimal comma is inferred from other row:
  files: {labs.csv: "id;date;result\np1;2020-01-03;4,125\np1;2020-01-03;36,6\n"}
  rules: labs
  tables: {measurement: {value_as_number: [4.125, 36.6]}}

decimal mark ambiguous fails:
  each: [",", ";"]
  files: {labs.csv: "id$eachdate$eachresult\np1$each2020-01-03$each\"4,125\"\np1$each2020-01-03$each7\n"}
  rules: labs
  status: 1
  messages: ["labs.csv, row 2, column 'result'", decimal_mark]

decimal_mark option resolves ambiguity:
  files: {labs.csv: "id;date;result\np1;2020-01-03;4,125\np1;2020-01-03;4.125\n"}
  rules: labs
  options: {decimal_mark: ","}
  tables: {measurement: {value_as_number: [4.125, 4125]}}

decimal_mark option leaves typed numbers unchanged:
  each: [labs.parquet, labs.xlsx]
  files: {$each: "id,date,result\np1,2020-01-03,4.125\n"}
  rules: labs
  options: {decimal_mark: ","}
  tables: {measurement: {value_as_number: [4.125]}}

number with unit suffix sets unit source value:
  each: [1, auto]
  files:
    labs.csv: |
      id,date,result
      p1,2020-01-03,7
      p1,2020-01-03,<5.2 mmol/L
      p1,2020-01-03,45%
      p1,2020-01-03,120/80
  rules: labs
  options: {number_of_rows_per_chunk: $each}
  tables:
    measurement:
      value_as_number: [7, 5.2, 45, ""]
      operator_concept_id: ["", 4171756, "", ""]
      unit_source_value: ["", mmol/L, "%", ""]
  totals: {values_unreadable: 1}

unit column overrides unit suffix:
  files: {labs.csv: "id,date,result,unit\np1,2020-01-03,5 mg,MG\np1,2020-01-03,6 mg,\n"}
  rules: labs
  options: {sources: {labs.csv: {measurement: {field_mappings: {unit_source_value: unit}}}}}
  tables: {measurement: {value_as_number: [5, 6], unit_source_value: [MG, mg]}}

unit constant overrides unit suffix:
  files: {labs.csv: "id,date,result\np1,2020-01-03,5 mg\n"}
  rules: labs
  options: {sources: {labs.csv: {measurement: {constant_mappings: {unit_source_value: MG}}}}}
  tables: {measurement: {value_as_number: [5], unit_source_value: [MG]}}

quantity keeps unit and supply is converted to days:
  files:
    events.csv: |
      id,date,amount,supply
      p1,2020-01-03,28 tablets,28 days
      p1,2020-01-04,56,2 weeks
      p1,2020-01-05,2 x 28,3 months
  rules:
    drug_exposure:
      drug:
        person_id: *events_person_id
        drug_exposure_start_datetime: *start_date
        drug_concept_id: *constant_concept
        quantity: {source_table: events.csv, source_field: amount}
        days_supply: {source_table: events.csv, source_field: supply}
  tables:
    drug_exposure:
      quantity: [28, 56, ""]
      dose_unit_source_value: [tablets, "", ""]
      days_supply: [28, 14, ""]
  totals: {values_unreadable: 2}

value_as_number comes from result column and not test code:
  files: {labs.csv: "id,date,test,result\np1,2020-01-03,1234,13.5\n"}
  rules:
    measurement:
      test:
        person_id: &labs_person_id {source_table: labs.csv, source_field: id}
        measurement_datetime: &lab_date {source_table: labs.csv, source_field: date}
        measurement_concept_id: &test_concept
          {source_table: labs.csv, source_field: test, term_mapping: {1234: 3000}}
        measurement_source_value: {source_table: labs.csv, source_field: test}
        value_source_value: {source_table: labs.csv, source_field: result}
  tables: {measurement: {value_as_number: [13.5]}}

test and answer concepts in one v1 rule give one record:
  files: &answer_files
    labs.csv: "id,date,test,result\np1,2020-01-03,1234,POS\np1,2020-01-03,1234,other\n"
  rules:
    measurement:
      test:
        person_id: *labs_person_id
        measurement_datetime: *lab_date
        measurement_concept_id: *test_concept
        value_as_concept_id:
          {source_table: labs.csv, source_field: result, term_mapping: {POS: 9191}}
  tables: &answer_tables
    measurement: {measurement_concept_id: [3000, 3000], value_as_concept_id: [9191, ""]}

test and answer concepts in one v2 block give one record:
  files: *answer_files
  rules:
    measurement:
      labs.csv:
        person_id_mapping: &person_id_mapping {source_field: id, dest_field: person_id}
        date_mapping: {source_field: date, dest_field: [measurement_datetime]}
        concept_mappings:
          result: {"*": {measurement_concept_id: [3000]}, POS: {value_as_concept_id: [9191]}}
  tables: *answer_tables

long value is truncated by characters and counted:
  files:
    labs.csv: |
      id,date,result
      p1,2020-01-03,é123456789é123456789é123456789é123456789é123456789é123456789é123456789
  rules: labs
  tables:
    measurement: {measurement_source_value: [é123456789é123456789é123456789é123456789é123456789]}
  totals: {values_cut: 1}

tabs, quotes, backslashes and line breaks are preserved:
  files: {labs.csv: "id,date,result\np1,2020-01-03,\"a\tb \"\"c\"\" \\n d\ne\r\nf\"\n"}
  rules: labs
  tables: {measurement: {measurement_source_value: ["a\tb \"c\" \\n d\ne\r\nf"]}}

quote inside unquoted value is literal:
  files: {labs.csv: "id,date,result\np1,2020-01-03,6'1\"\np2,2020-01-03,4'11\"\n"}
  rules: labs
  tables: {measurement: {measurement_source_value: ["6'1\"", "4'11\""]}}

format_level 0 leaves optional fields as written:
  files: {labs.csv: "id,date,result\np1,2020-01-03,POS\n"}
  rules: labs
  options: {format_level: 0}
  tables:
    measurement:
      {value_as_number: [POS], measurement_datetime: [2020-01-03], measurement_date: [2020-01-03]}

format_level 2 fails on unconvertible value:
  files: {labs.csv: "id,date,result\np1,2020-01-03,1\np1,2020-01-03,POS\n"}
  rules: labs
  options: {format_level: 2}
  status: 1
  messages: ["labs.csv, row 3, column 'result'"]

automatic filling disabled derives only required fields:
  files: {labs.csv: "id,date,result\np1,2020-01-03,5\n"}
  rules: labs
  options: {dont_automatically_fill_missing_columns: true}
  tables:
    person: {year_of_birth: [1980, 1975], month_of_birth: ["", ""]}
    measurement: {value_as_number: [""], measurement_date: [2020-01-03]}

code in different case is unmapped with hint:
  files: &lowercase_files {events.csv: "id,date,code\np1,2020-01-03,a\np1,2020-01-03,Z\np1,2020-01-04,a\n"}
  messages: [only by case, ignore_case]
  tables: {condition_occurrence: {person_id: []}}
  unmapped: [[events.csv, code, a, 2, differs only by case from 'A'], [events.csv, code, Z, 1, ""]]

ignore_case matches and keeps source value as written:
  files: *lowercase_files
  options: {ignore_case: code}
  tables: {condition_occurrence: {condition_source_value: [a, a]}}

formula is escaped in report and verbatim in table:
  each: ["=1+1", "@SUM(A1)", "+A1", "-A1"]
  files: {people.csv: "id,sex,born\n$each,$each,1980-01-02\n"}
  tables: {person: {person_id: [$each], gender_source_value: [$each]}}
  unmapped: [[people.csv, sex, "'$each", 1, ""]]

formula as column name is escaped in rejects:
  files: {people.csv: "id,=born\np1,1980-01-02\np2,never\n"}
  rules:
    person:
      born: {person_id: *people_person_id, birth_datetime: {source_table: people.csv, source_field: =born}}
  rejects: [[people.csv, 3, "'=born", bad date]]

# Persons

person id differing by leading zeros is rejected with hint:
  each: [7, 0007, 7.0]
  files:
    people.csv: "id,sex,born\n007,F,1980-01-02\n"
    events.csv: "id,date,code\n$each,2020-01-03,A\n"
  rejects: [[events.csv, 2, id, "unknown person: a known id differs only by leading zeros"]]

person id differing by decimal suffix is rejected with hint:
  files:
    people.csv: "id,sex,born\n7,F,1980-01-02\n8.0,F,1980-01-02\n"
    events.csv: "id,date,code\n7.0,2020-01-03,A\n8,2020-01-03,A\n"
  rejects:
    - [events.csv, 2, id, "unknown person: a known id differs only by a final .0"]
    - [events.csv, 3, id, "unknown person: a known id differs only by a final .0"]

person repeated identically is merged without conflict:
  files: {people.csv: "id,sex,born\np1,F,1980-01-02\n p1 ,F,1980-01-02\n"}
  tables: {person: {person_id: [p1]}}
  totals: {conflicts: 0}

person attributes from two files are merged:
  files: {people.csv: "id,sex,born\np1,F,1980-01-02\n", races.csv: "id,race\np1,W\n"}
  rules: &race_rules
    person:
      people.csv:
        person_id_mapping: *person_id_mapping
        date_mapping: {source_field: born, dest_field: [birth_datetime]}
        concept_mappings: {sex: {F: {gender_concept_id: [8532]}}}
      races.csv:
        person_id_mapping: *person_id_mapping
        concept_mappings:
          race: {W: {race_concept_id: [8527]}, WA: {race_concept_id: [8527, 8515]}}
  tables: {person: {gender_concept_id: [8532], race_concept_id: [8527]}}

person with two race concepts keeps last and counts conflict:
  files: {people.csv: "id,sex,born\np1,F,1980-01-02\n", races.csv: "id,race\np1,WA\n"}
  rules: *race_rules
  tables: {person: {race_concept_id: [8515]}}
  totals: {conflicts: 1}

death repeated keeps latest date:
  files: {deaths.csv: "id,died\np1,2023-07-01\np1,2022-09-15\np2,2021-02\n"}
  rules:
    death:
      died:
        person_id: {source_table: deaths.csv, source_field: id}
        death_datetime: {source_table: deaths.csv, source_field: died}
  tables: {death: {person_id: [p1, p2], death_date: [2023-07-01, 2021-02-28]}}
  totals: {conflicts: 1}

# Files

delimited file in any layout gives same records:
  each:
    - "id;date;code\np1;2020-01-03;A\np2;2020-02-04;B\n"
    - "id\tdate\tcode\np1\t2020-01-03\tA\np2\t2020-02-04\tB\n"
    - "id|date|code\np1|2020-01-03|A\np2|2020-02-04|B"
    - "id,date,code\rp1,2020-01-03,A\rp2,2020-02-04,B\r"
    - "\uFEFFid,date,code\r\np1,2020-01-03,A\r\np2,2020-02-04,B\r\n"
    - "\nid,date,code\n\np1,2020-01-03,A\n,,\n  \np2,2020-02-04,B\n\n"
    - "id,date,code,\np1,2020-01-03,A,,,\np2,2020-02-04,B\n"
    - "Ward 9, by date\ncode,as of May\n\nid;date;code\np1;2020-01-03;A\np2;2020-02-04;B\n"
    - "sep=;\nid;date;code\np1;2020-01-03;A\np2;2020-02-04;B\n"
  files: {events.csv: $each}
  tables: &two_event_tables
    condition_occurrence:
      person_id: [p1, p2]
      condition_start_date: [2020-01-03, 2020-02-04]
      condition_concept_id: [11, 12]
  totals: {rows_read: 4, rows_mapped: 4}

file in any format gives same records:
  each: [events.txt, events.csv.gz, events.parquet, events.xlsx]
  files: {$each: "id,date,code\np1,2020-01-03,A\n,2020-01-03,A\np2,2020-02-04,B\n"}
  tables: *two_event_tables
  rejects: [[$each, 3, id, no person id]]

file and column names match despite case, spaces or extension:
  files:
    PEOPLE.tsv: " ID \tSex\tBORN\np1\tF\t1980-01-02\n"
    a_table_name_longer_than_31_characters.csv: "id,date,code\np1,2020-01-03,A\n"
  rules:
    condition_occurrence:
      a_table_name_longer_than_31_cha:
        person_id_mapping: *person_id_mapping
        date_mapping: {source_field: date, dest_field: [condition_start_datetime]}
        concept_mappings: {code: {A: {condition_concept_id: [11]}}}
  tables: {condition_occurrence: {person_id: [p1]}}

rejected rows have spreadsheet row numbers:
  files:
    events.csv: |
      id,date,code
      p1,2020-02-30,A

      p1,2020-01-01,A,extra
      p1,2020-01-01
      ,2020-01-01,A
      p1,,A
      p1,2020-01-01,A,,
      p2,2020-01-01,A,,
      p1,2020-01-01,A,,
  tables: {condition_occurrence: {person_id: [p1, p2, p1]}}
  rejects:
    - [events.csv, 2, date, bad date]
    - [events.csv, 4, "", too many cells]
    - [events.csv, 5, "", too few cells]
    - [events.csv, 6, id, no person id]
    - [events.csv, 7, date, no date]

number_of_rows_to_process limits rows:
  files: {events.csv: "id,date,code\np1,2020-01-03,A\np2,2020-02-04,B\np1,2020-03-05,A\n"}
  options: {number_of_rows_to_process: 2}
  tables: *two_event_tables

unclosed quote fails:
  each: ["", "\n", "\np1,2020-01-05,A\n", "\np1,2020-01-05,\"A\"\n"]
  files: {events.csv: "id,date,code\np1,2020-01-03,A\np2,2020-01-04,\"B$each"}
  status: 1
  messages: ["events.csv, row 3: an unclosed quote"]

non-UTF-8 file without encoding option fails:
  each: [cp1252, utf-16]
  files: &accented_files
    people.csv: "id,sex,born\np1,féminin,1980-01-02\n"
  file_encoding: $each
  status: 1
  messages: [people.csv, "`encoding`"]

non-UTF-8 file with encoding option is decoded:
  each: [cp1252, utf-16]
  files: *accented_files
  file_encoding: $each
  options: {encoding: $each}
  tables: {person: {gender_source_value: [féminin]}}

emptied file fails and keeps records:
  each: ["", "\r\n", "id,date,code\n"]
  previous_files: {events.csv: "id,date,code\np1,2020-01-03,A\np2,2020-02-04,B\n"}
  files: {events.csv: $each}
  status: 1
  messages: [events.csv]
  tables: *two_event_tables
