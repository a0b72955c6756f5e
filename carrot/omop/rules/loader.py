"""Loads a v1 or v2 rules file, adds the config's `sources` overrides, and validates the result against the CDM."""

import gc
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from carrot.config.omop import MappingOptions, SourceOverrides, SourceSelection
from carrot.errors import ConfigError, find_closest_name, format_os_error, suggest_name
from carrot.extract.discovery import find_table_file, normalize_table_name
from carrot.omop import cdm
from carrot.omop.rules import v2
from carrot.omop.rules.code_lookups import apply_ignore_case, matches_code_column, skip_codes_of_rules
from carrot.omop.rules.derived_records import add_term_persons, link_derived_groups
from carrot.omop.rules.events import DEFAULT_TABLE_KEY, parse_events
from carrot.omop.rules.field_overrides import OVERRIDE_KEYS, add_overrides, parse_overrides, remove_main_lookup
from carrot.omop.rules.json_validation import (
    RuleError,
    get_names,
    parse_known_keys,
    parse_name,
    parse_object,
    prefix_error_path,
    to_json_pairs,
)
from carrot.omop.rules.model import EVENTS_KEY, FieldOverrides, LookupRole, Rule, RuleGroup, RuleSet
from carrot.omop.rules.normalization import normalize_groups
from carrot.omop.rules.references import add_implied_mappings, check_references, link_groups
from carrot.omop.rules.v1 import V1TableParser

MAX_RULES_BYTES = 1 << 30
SOURCES_KEY = "sources"
# Stored format: the label of a v1 rule that is given in a list. `objects` also selects rules by it.
LISTED_RULE_LABEL = "rule {}"


def read_rules(path: Path | None, cdm_version: str, options: MappingOptions) -> tuple[RuleSet, list[str]]:
    """Return the valid rules of the file at `path` and of `options.sources`, and a message for each error.

    Raises:
        ConfigError: The file cannot be read.
    """
    loader, rules = _RulesLoader(cdm_version, options), RuleSet({}, [])
    # Garbage collection while millions of objects are being allocated doubles the time.
    gc.disable()
    try:
        with loader.collect_errors():
            rules = loader.parse_rules(_read_json(path) if path else (("cdm", ()),))
    except RecursionError:
        loader.errors.append(RuleError("nested too deep. Export it again."))
    finally:
        gc.enable()
    # `events` finds an error once for each of its tables.
    errors = {_split_path(error) if _is_in_events(error) else error: error for error in loader.errors}
    return rules, [_format_error(error, path, options.sources) for error in errors.values()]


def _split_path(error: RuleError) -> tuple[str, ...]:
    return tuple(key for segment in error.path for key in segment.split(" > "))


def _is_in_events(error: RuleError) -> bool:
    keys = _split_path(error)
    return keys[:1] == (SOURCES_KEY,) and keys[2:3] == (EVENTS_KEY,)


def _format_error(error: RuleError, path: Path | None, sources: SourceOverrides) -> str:
    """Prefix `error` with its config line if it is under `sources`, and otherwise with the rules file's `path`."""
    keys = _split_path(error)
    is_in_config = keys[:1] == (SOURCES_KEY,) or not path
    return f"{sources.get_location(keys[1:]) if is_in_config else path}: {error}"


def _read_json(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_RULES_BYTES:
            raise RuleError("a rules file may be at most 1 GB. Split it.")
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
        del content
        root = json.loads(text, object_pairs_hook=tuple)
        if "\\ud" in text or "\\uD" in text:
            # JSON can escape an unpaired surrogate, which no output could encode.
            json.dumps(root, ensure_ascii=False).encode()
        return root
    except OSError as error:
        raise ConfigError(f"Cannot read the rules {format_os_error(error)}. Correct `rules`.") from None
    except json.JSONDecodeError as error:
        raise RuleError(
            f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}. "
            "Look for a missing or extra comma, quote or bracket there, or export the rules again."
        ) from None
    except UnicodeEncodeError as error:
        surrogate = ord(error.object[error.start])
        raise RuleError(f"\\u{surrogate:x} is an unpaired Unicode surrogate. Complete the pair or remove it.") from None
    except UnicodeError:
        raise RuleError("not readable as text. Save it as UTF-8.") from None
    except RecursionError, ValueError:
        raise RuleError("nested too deep, or holds a huge number. Export it again.") from None


class _ConfigBlock(NamedTuple):
    """What a block under `sources`, at the key path `path`, gives one CDM table."""

    path: tuple[str, ...]
    table_name: str
    overrides: FieldOverrides


class _RulesLoader:
    """Builds the `RuleSet` of one file. It continues after an invalid rule, so that all errors are reported at once."""

    def __init__(self, cdm_version: str, options: MappingOptions) -> None:
        cdm_tables = cdm.get_tables(cdm_version)
        self._tables = {name: table for name, table in cdm_tables.items() if name in cdm.MAIN_CONCEPT_FIELDS}
        self._options = options
        self.errors: list[RuleError] = []
        self._labels: list[str] = []
        self._event_rule_count = 0
        # The CDM tables for which `objects` or `max_rules` excluded a rule.
        self._filtered_tables: set[str] = set()

    @contextmanager
    def collect_errors(self, *path: str) -> Iterator[None]:
        """Suppress a `RuleError` that the block raises, and append it to `errors` under `path`."""
        try:
            yield
        except RuleError as error:
            self.errors.append(error.with_path_prefix(*path))

    def parse_rules(self, root: Any) -> RuleSet:
        """Return the normalized rules of the JSON document `root`, with the config's overrides."""
        document = parse_known_keys(root, required=("cdm",), allowed=("metadata", "cdm", "na_values"))
        with prefix_error_path("metadata"):
            metadata = parse_object(document.get("metadata") or ())
            id_nodes = dict(metadata["person_id"]) if type(metadata.get("person_id")) is tuple else {}
            person_columns = {source: parse_name(node, source) for source, node in id_nodes.items()}
        with prefix_error_path("cdm"):
            nodes_by_table = parse_object(document["cdm"])
        groups = []
        for table_name, node in nodes_by_table.items():
            with self.collect_errors("cdm", table_name):
                self._check_table_name(table_name)
                if self._is_table_selected(table_name):
                    groups += self._parse_table(self._tables[table_name], node, person_columns)
        for source, node in self._options.sources.blocks.items():
            with self.collect_errors(SOURCES_KEY, source):
                for block in self._parse_source_blocks(source, parse_object(to_json_pairs(node))):
                    with self.collect_errors(*block.path):
                        self._add_config_overrides(groups, source, block)
        groups = [group for group in groups if self._is_table_selected(group.table)]
        normalized_groups = self._normalize_groups(groups)
        with self.collect_errors():
            table_names = [*nodes_by_table, *(group.table for group in (*groups, *normalized_groups))]
            self._report_selection_errors(table_names, normalized_groups)
            check_references(self._tables, normalized_groups)
        text_metadata = {key: value for key, value in metadata.items() if isinstance(value, str)}
        return RuleSet(text_metadata, normalized_groups, tuple(get_names(document, "na_values")))

    def _parse_table(self, table: cdm.CdmTable, node: Any, person_columns: dict[str, str]) -> list[RuleGroup]:
        """Parse `cdm.<table>`: a list of v1 rules, or an object of v1 rules by label and v2 blocks by source table."""
        if is_list := type(node) is list:
            entries = {LISTED_RULE_LABEL.format(number): entry for number, entry in enumerate(node, 1)}
        else:
            entries = parse_object(node)
        v1_parser = V1TableParser(table, person_columns)
        v2_groups = []
        for key, entry in entries.items():
            try:
                if not is_list and v2.is_block(entry):
                    if table.name != "person" and (self._options.objects or self._options.max_rules):
                        raise RuleError(
                            "`objects` and `max_rules` choose among labelled rules, which v2 files do not have. "
                            "Use `tables` instead."
                        )
                    collect_errors = partial(self.collect_errors, "cdm", table.name, key)
                    v2_groups += v2.parse_block(
                        self._tables, table.name, parse_name(key, "the source table"), entry, collect_errors
                    )
                elif self._count_and_select_rule(table.name, key):
                    v1_parser.add_rule(key, entry)
                else:
                    self._filtered_tables.add(table.name)
            except RuleError as error:
                self.errors.append(error.with_path_prefix("cdm", table.name, key))
        return v2_groups + v1_parser.groups

    def _check_table_name(self, table_name: str, *other_names: str) -> None:
        if table_name not in self._tables:
            suggestion = suggest_name(table_name, [*self._tables, *other_names])
            raise RuleError(f"rules cannot fill a table '{table_name}'. {suggestion}")

    def _is_table_selected(self, table_name: str) -> bool:
        return not self._options.tables or table_name in ("person", *self._options.tables)

    def _count_and_select_rule(self, table_name: str, label: str) -> bool:
        """Count a v1 rule, and return whether `objects` and `max_rules` select it."""
        self._labels.append(label)
        if table_name == "person":
            return True
        if self._options.objects and label not in self._options.objects:
            return False
        self._event_rule_count += 1
        return not self._options.max_rules or self._event_rule_count <= self._options.max_rules

    def _parse_source_blocks(self, source: str, nodes: dict[str, Any]) -> list[_ConfigBlock]:
        """Return the blocks of `sources.<source>` for the selected tables, starting with those that name a person."""
        blocks = []
        for key, node in nodes.items():
            is_list = key == EVENTS_KEY and isinstance(node, list) and bool(node)
            for index, item in enumerate(node if is_list else [node]):
                path = (SOURCES_KEY, source, key, *([str(index)] if is_list else []))
                with self.collect_errors(*path):
                    overrides_by_table = self._parse_config_overrides(key, to_json_pairs(item), path)
                    blocks += [_ConfigBlock(path, *pair) for pair in overrides_by_table.items()]
        selected_blocks = [block for block in blocks if self._is_table_selected(block.table_name)]
        if any("person_id" in block.overrides.copies for block in selected_blocks[:1]):
            return selected_blocks
        return sorted(selected_blocks, key=lambda block: "person_id" not in block.overrides.copies)

    def _parse_config_overrides(self, key: str, node: Any, path: tuple[str, ...]) -> dict[str, FieldOverrides]:
        """Parse the block under `key`, which is a CDM table or `events`. Return its overrides by table."""
        is_events, collect_errors = key == EVENTS_KEY, partial(self.collect_errors, *path)
        if not is_events:
            self._check_table_name(key, EVENTS_KEY, "reader", *SourceSelection.model_fields)
            if not self._is_table_selected(key):
                return {}
        block, valid_keys = parse_object(node), (*OVERRIDE_KEYS, *([DEFAULT_TABLE_KEY] if is_events else []))
        for unknown_key in block.keys() - set(valid_keys):
            self.errors.append(RuleError(f"unknown key. {suggest_name(unknown_key, valid_keys)}", *path, unknown_key))
        if is_events:
            overrides_by_table = parse_events(self._tables, block, collect_errors)
        else:
            overrides_by_table = {key: parse_overrides(self._tables[key], block, collect_errors)}
        for overrides in overrides_by_table.values():
            overrides.replaces_rules = True
            overrides.locations = {name: " > ".join((*path, keys)) for name, keys in overrides.locations.items()}
        return overrides_by_table

    def _add_config_overrides(self, groups: list[RuleGroup], source: str, block: _ConfigBlock) -> None:
        """Attach `block` to the matching `groups`, or else append a group for every row."""
        table, overrides = self._tables[block.table_name], block.overrides
        source_names = {group.source for group in groups}
        source_keys = {normalize_table_name(name) for name in source_names if find_table_file(name, Path(), [source])}
        source_groups = [group for group in groups if normalize_table_name(group.source) in source_keys]
        table_groups = [group for group in source_groups if group.table == table.name and not _is_from_events(group)]
        if block.path[2] == EVENTS_KEY:
            _share_with_rules(table, overrides, table_groups)
        elif table_groups:
            groups += add_overrides(table, table_groups, overrides)
            return
        elif table.name in self._filtered_tables:
            return
        if not source_groups and "person_id" not in overrides.copies and "person_id" in table.fields:
            names_by_key = {normalize_table_name(name): name for name in source_names}
            closest_key = find_closest_name(normalize_table_name(source), names_by_key)
            suggestion = f" Did you mean '{names_by_key[closest_key]}'?" if closest_key else ""
            raise RuleError(f"no rule reads {source}, so `field_mappings` must name its person_id.{suggestion}")
        person_columns = {group.person_column for group in source_groups if group.person_column}
        copies = {"person_id": person_columns.pop()} if len(person_columns) == 1 else {}
        source_name = source_groups[0].source if source_groups else source
        new_group = RuleGroup(table.name, source_name, None, copies, {}, [Rule(None, {})], " > ".join(block.path))
        new_group.overrides = (overrides,)
        groups.append(new_group)

    def _normalize_groups(self, groups: list[RuleGroup]) -> list[RuleGroup]:
        for source_groups in _group_by_source(groups):
            add_implied_mappings(source_groups)
        add_term_persons(groups)
        groups_by_table_and_source = defaultdict(list)
        for group in groups:
            groups_by_table_and_source[group.table, normalize_table_name(group.source)].append(group)
        normalized_groups = []
        for (table_name, _), table_groups in groups_by_table_and_source.items():
            with self.collect_errors():
                normalized_groups += normalize_groups(self._tables[table_name], table_groups, self._options)
        # A group that an error has removed would cause further errors in those that refer to it.
        for source_groups in [] if self.errors else _group_by_source(normalized_groups):
            with self.collect_errors():
                apply_ignore_case(source_groups, self._options.ignore_case)
                skip_codes_of_rules(source_groups)
                link_groups(self._tables, source_groups)
                links = link_derived_groups(source_groups)
                normalized_groups += [group for group in links if self._is_table_selected(group.table)]
        return normalized_groups

    def _report_selection_errors(self, table_names: list[str], groups: list[RuleGroup]) -> None:
        """Report each name in `tables` and `objects` that the rules do not have, and a file with no rules."""
        for key, selected_names, valid_names in (
            ("tables", self._options.tables, list(dict.fromkeys(table_names))),
            ("objects", self._options.objects, self._labels),
        ):
            self.errors += [
                RuleError(f"`{key}` names '{name}', which these rules lack. {suggest_name(name, valid_names)}")
                for name in selected_names
                if name not in valid_names
            ]
        if not groups and not self.errors:
            raise RuleError("holds no rules. Export it again.", "cdm")


def _group_by_source(groups: list[RuleGroup]) -> list[list[RuleGroup]]:
    groups_by_source = defaultdict(list)
    for group in groups:
        groups_by_source[normalize_table_name(group.source)].append(group)
    return list(groups_by_source.values())


def _is_from_events(group: RuleGroup) -> bool:
    lookups = (lookup for overrides in group.overrides for lookup in overrides.code_lookups.values())
    return any(lookup.role == LookupRole.ROUTED for lookup in lookups)


def _share_with_rules(table: cdm.CdmTable, overrides: FieldOverrides, groups: list[RuleGroup]) -> None:
    """Give the fields of an `events` block to those of `groups` that map some of its codes."""
    if lookup := overrides.code_lookups.get(str(table.main_concept_field)):
        for group in groups:
            if matches_code_column(group, lookup):
                group.overrides += (remove_main_lookup(table, overrides),)
