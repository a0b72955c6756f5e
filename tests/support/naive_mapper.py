"""A reference implementation of the OMOP mapping, one row and one rule at a time. It shares no code with carrot."""

from collections import Counter, defaultdict
from datetime import datetime, timedelta
from typing import NamedTuple

NULL_VALUES = ("", "NA", "N/A", "NULL", "NaN")
DATE_FORMATS = ("%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S", "%d-%b-%Y", "%Y%m%d")
OPERATORS = {"<": "4171756", ">": "4172704"}
TYPE_CONCEPT_ID = "32817"
PLACEHOLDER_DAYS = ("1753-01-01", "1899-12-30", "1900-01-01", "2099-12-31", "9999-12-31")
BIRTH_PLACEHOLDER = datetime(1900, 1, 1)
# The prefix of each table's fields, and of its start date.
FIELD_PREFIXES_BY_TABLE = {
    "condition_occurrence": ("condition", "condition_start"),
    "drug_exposure": ("drug", "drug_exposure_start"),
    "observation": ("observation", "observation"),
    "measurement": ("measurement", "measurement"),
    "death": ("cause", "death"),
}


class InvalidDateError(Exception):
    """A value matches none of `DATE_FORMATS`."""


def get_text(row, column, listed_values=()):
    """Return the trimmed value of `column`, or None if it is a null marker that is not in `listed_values`."""
    text = row[column].strip()
    return text if text in map(str.strip, listed_values) or text not in NULL_VALUES else None


def match_value(row, column, listed_values):
    """Return the one of `listed_values` that `column` matches, or else its trimmed text. Return None for a null."""
    if (text := get_text(row, column, listed_values)) is None:
        return None
    spellings = [row[column], text, *(value for value in listed_values if value.strip() == text)]
    return next((value for value in spellings if value in listed_values), text)


def parse_timestamp(row, column, is_birth=False):
    """Return the timestamp in `column`, or None for a null or a placeholder. Raise `InvalidDateError` if invalid."""
    if (value := get_text(row, column)) is None:
        return None
    for date_format in DATE_FORMATS:
        try:
            timestamp = datetime.strptime(value, date_format)
        except ValueError:
            continue
        is_placeholder = str(timestamp.date()) in PLACEHOLDER_DAYS
        is_valid = not is_placeholder or (is_birth and timestamp == BIRTH_PLACEHOLDER)
        return timestamp if is_valid else None
    raise InvalidDateError


class RuleMatch(NamedTuple):
    """A rule that matched `column`. `copies` maps CDM fields to source columns, and `constants` to concept ids."""

    column: str
    copies: dict
    constants: dict
    is_fallback: bool
    # Whether the rule names specific source values, as opposed to having only a wildcard.
    has_listed_values: bool

    @property
    def concept_id(self):
        """The first concept id that the rule assigns."""
        return next(iter(self.constants.values()))


def match_v1_rule(rule, row, listed_by_column):
    """Yield a `RuleMatch` if the v1 `rule` matches `row`."""
    concept_mapping = next(field_mapping for field, field_mapping in rule.items() if "term_mapping" in field_mapping)
    column, term_mapping = concept_mapping["source_field"], concept_mapping["term_mapping"]
    value, is_listed = match_value(row, column, listed_by_column[column]), isinstance(term_mapping, dict)
    if value is None or (is_listed and value not in term_mapping):
        return
    copies = {
        field: field_mapping["source_field"]
        for field, field_mapping in rule.items()
        if "term_mapping" not in field_mapping
    }
    constants = {
        field: field_mapping["term_mapping"][value] if is_listed else field_mapping["term_mapping"]
        for field, field_mapping in rule.items()
        if "term_mapping" in field_mapping
    }
    yield RuleMatch(column, copies, constants, not is_listed, is_listed)


def match_v2_rule(rule, row, listed_by_column):
    """Yield a `RuleMatch` for each concept that the v2 `rule` gives `row`."""
    dates = rule["date_mapping"]
    context_fields = {"person_id": "id", **dict.fromkeys(dates["dest_field"], dates["source_field"])}
    for column, mapping in rule["concept_mappings"].items():
        if (value := match_value(row, column, listed_by_column[column])) is not None:
            concept_ids_by_field = mapping.get(value, mapping.get("*", {}))
            has_listed_values = bool(mapping.keys() - {"*", "original_value"})
            copies = context_fields | rule.get("field_mappings", {})
            copies |= dict.fromkeys(mapping["original_value"], column)
            for ids in zip(*concept_ids_by_field.values(), strict=True):
                constants = dict(zip(concept_ids_by_field, ids, strict=True))
                yield RuleMatch(column, copies, constants, value not in mapping, has_listed_values)


def match_event_rules(cdm, file, row, listed_by_column):
    """Yield `(table, match, is_code)` for each event of `row`. `is_code` is false for a measured value."""
    matches = [
        (table, match)
        for table in FIELD_PREFIXES_BY_TABLE
        for match_rule, rule in iterate_rules(cdm, table, file)
        for match in match_rule(rule, row, listed_by_column)
    ]
    for table, match in matches:
        same_column = [(other_table, other) for other_table, other in matches if other.column == match.column]
        is_zero_fallback = match.is_fallback and not any(
            other.concept_id for other_table, other in same_column if other_table == table and other.is_fallback
        )
        if not is_zero_fallback or not any(
            other.concept_id for other_table, other in same_column if other_table != table and not other.is_fallback
        ):
            is_code = not match.is_fallback or (is_zero_fallback and match.has_listed_values)
            yield table, match, is_code


def iterate_rules(cdm, table, file):
    """Yield `(match_rule, rule)` for each rule from `file` to `table`, with the match function of its version."""
    for name, rule in cdm.get(table, {}).items():
        if "concept_mappings" in rule:
            if name == file:
                yield match_v2_rule, rule
        elif rule["person_id"]["source_table"] == file:
            yield match_v1_rule, rule


def collect_listed_values(cdm, file):
    """Return the source values that the rules of `file` name, by column."""
    listed_by_column = defaultdict(set)
    for table in cdm:
        for match_rule, rule in iterate_rules(cdm, table, file):
            if match_rule is match_v2_rule:
                for column, mapping in rule["concept_mappings"].items():
                    listed_by_column[column] |= mapping.keys() - {"*", "original_value"}
                continue
            for field_mapping in rule.values():
                if "term_mapping" in field_mapping:
                    term_mapping = field_mapping["term_mapping"]
                    listed_by_column[field_mapping["source_field"]] |= set(
                        term_mapping if isinstance(term_mapping, dict) else ()
                    )
    return listed_by_column


def restore_float_codes(rows, listed_by_column):
    """Return `rows` with `5.0` changed to `5` in each column of integer codes that was exported as floats."""
    for column, values in listed_by_column.items():
        texts = [text for row in rows if (text := get_text(row, column, values))]
        if (
            all(text.endswith(".0") for text in texts)
            and any(value.isdigit() for value in values)
            and not any("." in value for value in values)
        ):
            rows = [row | {column: row[column].removesuffix(".0")} for row in rows]
    return rows


def find_unmapped(cdm, file, row, listed_by_column):
    """Yield `(column, value)` for each value of `row` that maps to no concept, or to concept 0."""
    mapped_columns = {
        match.column
        for table in cdm
        for match_rule, rule in iterate_rules(cdm, table, file)
        for match in match_rule(rule, row, listed_by_column)
        if match.concept_id
    }
    for column, values in listed_by_column.items():
        is_na_code = values and row[column] == "NA"
        if column not in mapped_columns and (is_na_code or get_text(row, column, values)):
            yield column, row[column].strip()


def build_event(table, row, match, is_code, listed_by_column):
    """Return the record that `match` produces from `row`, or None if it is rejected."""
    prefix, start_prefix = FIELD_PREFIXES_BY_TABLE[table]
    record = {field: str(value) for field, value in match.constants.items()}
    record[f"{'death' if table == 'death' else prefix}_type_concept_id"] = TYPE_CONCEPT_ID
    for field, column in match.copies.items():
        if field.endswith("_datetime"):
            try:
                timestamp = parse_timestamp(row, column)
            except InvalidDateError:
                timestamp = None
            record[field] = timestamp and str(timestamp)
            record[field.removesuffix("time")] = timestamp and str(timestamp.date())
        else:
            value = get_text(row, column, listed_by_column.get(column, ()))
            record[field] = value if field == "person_id" else value and value[:50]
    if not record["person_id"] or not record[f"{start_prefix}_date"]:
        return None
    if table == "drug_exposure":
        if (record.get("days_supply") or "").startswith("-"):
            del record["days_supply"]
        extra_days = timedelta(max(int(record.get("days_supply") or 1) - 1, 0))
        last_day = datetime.fromisoformat(record["drug_exposure_start_date"]) + extra_days
        if not record.get("drug_exposure_end_date"):
            record["drug_exposure_end_date"] = str(last_day.date())
    if table == "measurement" and not is_code:
        record |= parse_measurement(record["measurement_source_value"])
    return {field: value for field, value in record.items() if value}


def parse_measurement(value):
    """Return the number, operator and unit fields of a value such as `<5 mg`."""
    number, _, unit = value.lstrip("<>").partition(" ")
    if not number.replace(".", "", 1).isdigit():
        return {}
    operator = OPERATORS.get(value[0])
    return {"value_as_number": number, "operator_concept_id": operator, "unit_source_value": unit}


def update_person(people, row, rules, listed_by_column):
    """Merge `row` into `people`. Return False if it has no person id or an invalid birth date."""
    match_rule, rule = rules[0]
    is_v2 = match_rule is match_v2_rule
    try:
        column = rule["date_mapping" if is_v2 else "birth_datetime"]["source_field"]
        birth = parse_timestamp(row, column, is_birth=True)
    except InvalidDateError:
        return False
    if (person_id := get_text(row, "id")) is None:
        return False
    person = people.setdefault(person_id, {})
    if birth and (birth != BIRTH_PLACEHOLDER or "birth" not in person):
        parts = {"year_of_birth": birth.year, "month_of_birth": birth.month, "day_of_birth": birth.day}
        person["birth"] = parts | {"birth_datetime": birth}
    for attribute, column in (("gender", "sex"), ("race", "race")):
        field, value = f"{attribute}_concept_id", get_text(row, column, listed_by_column.get(column, ()))
        matches = [
            match.constants
            for match_rule, rule in rules
            for match in match_rule(rule, row, listed_by_column)
            if field in match.constants
        ]
        for constants in matches or ([{field: 0}] if value and column in listed_by_column else []):
            if constants[field] or not person.get(attribute, {}).get(field):
                person[attribute] = constants | {f"{attribute}_source_value": value[:50]}
    return True


def is_after_birth(table, record, people):
    """Return whether the record's person exists, and its date is not implausibly early for their birth."""
    if record["person_id"] not in people or table == "person":
        return record["person_id"] in people
    birth = people[record["person_id"]]["birth"]["birth_datetime"].date()
    earliest = birth if table == "death" else birth.replace(birth.year - 1, 1, 1)
    return record[f"{FIELD_PREFIXES_BY_TABLE[table][1]}_date"] >= str(earliest)


def merge_events(dumps):
    """Deduplicate the event counts of overlapping `dumps`. An event with an end replaces one without."""

    def get_group(event):
        table, fields = event
        return table, tuple(field for field in fields if "_end_date" not in field[0])

    def has_end(event):
        return any(name.endswith("_end_datetime") for name, _ in event[1])

    events, group_sizes = Counter(), Counter()
    for counts in dumps:
        events |= counts
        group_sizes |= Counter(map(get_group, counts.elements()))
    unfilled_counts = group_sizes - Counter(map(get_group, filter(has_end, events.elements())))
    for event in events:
        if not has_end(event):
            events[event] = unfilled_counts[get_group(event)]
    return events


def map_dumps(cdm, dumps):
    """Return the records by table, and the number of rows with each outcome.

    `dumps` are in order. Each is {file: rows}, or {file: {part number: rows}} for a multi-part table.
    """
    people, mapped_rows, unmapped = {}, [], Counter()
    for dump_index, dump in enumerate(dumps):
        for file, rows in sorted(dump.items()):
            listed_by_column = collect_listed_values(cdm, file)
            person_rules = list(iterate_rules(cdm, "person", file))
            if not any(list(iterate_rules(cdm, table, file)) for table in cdm):
                continue
            parts = [rows[key] for key in sorted(rows)] if isinstance(rows, dict) else [rows]
            for row in (row for part in parts for row in restore_float_codes(part, listed_by_column)):
                unmapped.update((file, *pair) for pair in find_unmapped(cdm, file, row, listed_by_column))
                records = [
                    (table, build_event(table, row, match, is_code, listed_by_column))
                    for table, match, is_code in match_event_rules(cdm, file, row, listed_by_column)
                    if table != "death" or row["date"] not in PLACEHOLDER_DAYS
                ]
                if person_rules:
                    is_valid_person = update_person(people, row, person_rules, listed_by_column)
                    records.append(("person", is_valid_person and {"person_id": get_text(row, "id")}))
                mapped_rows.append((dump_index, records))

    people = {key: attributes for key, attributes in people.items() if "birth" in attributes}
    outcome_counts, events_by_dump, deaths = Counter(), defaultdict(Counter), {}
    for dump_index, records in mapped_rows:
        valid_records = [
            (table, record) for table, record in records if record and is_after_birth(table, record, people)
        ]
        outcome_counts["rejected" if len(valid_records) < len(records) else "mapped" if records else "unmatched"] += 1
        for table, record in valid_records:
            if table == "death":
                latest = deaths.get(record["person_id"], record)
                if record["death_datetime"] >= latest["death_datetime"]:
                    deaths[record["person_id"]] = record
            elif table != "person":
                events_by_dump[dump_index][table, tuple(sorted(record.items()))] += 1
    events = merge_events(events_by_dump.values())
    tables = defaultdict(list, death=list(deaths.values()))
    for table, record in events.elements():
        tables[table].append(dict(record))
    tables["observation_period"] = list(build_periods(tables))
    tables["person"] = [build_person_record(key, attributes) for key, attributes in people.items()]
    tables["unmapped"] = unmapped
    return tables, outcome_counts


def build_person_record(person_id, attributes):
    """Return the `person` record for the attributes that `update_person` collected."""
    record = {"person_id": person_id} | {f"{prefix}_concept_id": 0 for prefix in ("gender", "race", "ethnicity")}
    for fields in attributes.values():
        record |= fields
    return {field: str(value) for field, value in record.items()}


def build_periods(tables):
    """Yield one observation period for each person, from their first to their last event date."""
    days_by_person = defaultdict(list)
    for records in tables.values():
        for record in records:
            dates = {field: day for field, day in record.items() if field.endswith("_date")}
            start = next(day for field, day in dates.items() if "_end_" not in field)
            days_by_person[record["person_id"]] += [day for day in dates.values() if day >= start]
    for person_id, person_days in days_by_person.items():
        yield {
            "person_id": person_id,
            "observation_period_start_date": min(person_days),
            "observation_period_end_date": max(person_days),
            "period_type_concept_id": TYPE_CONCEPT_ID,
        }
