"""Resolves codes through `value_mappings`, concept maps and the vocabulary, in that order."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import polars as pl

from carrot.config.reader_defaults import READER_VERSION
from carrot.engine.ledger import Ledger
from carrot.errors import ConfigError, InputError, format_os_error, suggest_name
from carrot.files import compute_digest
from carrot.omop.mapping.code_resolver import TARGET_SCHEMA
from carrot.omop.rules.model import CodeSystem
from carrot.omop.vocabulary.code_index import CodeIndex, open_code_index
from carrot.omop.vocabulary.concept_index import ConceptIndex
from carrot.omop.vocabulary.concept_map import ConceptMap, ConceptMapBuilder, StaleTarget
from carrot.omop.vocabulary.files import is_database_export
from carrot.omop.vocabulary.index import Vocabulary
from carrot.omop.vocabulary.index_files import IndexCache, IndexContent
from carrot.omop.vocabulary.normalization import DECIMAL_CODE, describe_malformed_code, match_code
from carrot.omop.vocabulary.search_keys import CodeQuery
from carrot.omop.vocabulary.targets import CodeMatch, DayRange, Target
from carrot.omop.vocabulary.vocabulary_ids import WELL_KNOWN_VOCABULARY_IDS, find_vocabulary_id

# Increment this when the same files and codes give another result.
RESOLVER_VERSION = 1


class CodeSystemError(ConfigError):
    """The lookup `system` cannot work as configured. The caller adds its location in the config."""

    def __init__(self, message: str, system: CodeSystem) -> None:
        super().__init__(message)
        self.system = system


class VocabularyResolver:
    """Implements `CodeResolver` for the systems given to `create_resolver`. It is pickled as a few paths."""

    def __init__(
        self, concept_index: ConceptIndex | None, code_index: CodeIndex | None, concept_maps: dict[str, ConceptMap]
    ) -> None:
        self._concept_index, self._code_index, self._concept_maps = concept_index, code_index, concept_maps
        self._system_warnings: list[str] = []

    @property
    def warnings(self) -> list[str]:
        """The messages to log about the vocabulary ids and the concept maps."""
        map_warnings = [warning for concept_map in self._concept_maps.values() for warning in concept_map.warnings]
        return list(dict.fromkeys(self._system_warnings + map_warnings))

    @property
    def stale_targets(self) -> list[StaleTarget]:
        """The targets in the concept maps that are not valid standard concepts."""
        return [target for concept_map in self._concept_maps.values() for target in concept_map.stale_targets]

    def resolve_codes(self, codes: pl.Series, system: CodeSystem) -> pl.DataFrame:
        """Return the targets of `codes`, as `CodeResolver.resolve_codes` specifies."""
        query = CodeQuery(codes.to_list(), system.ignore_case)
        override_matches = [
            self._match_values(query, system),
            *(self._concept_maps[name].match_codes(query, system.vocabulary_ids) for name in system.concept_maps),
        ]
        code_index = self._code_index
        vocabulary_matches = [code_index.match_codes(query, name) for name in system.vocabulary_ids if code_index]
        default_hint = self._describe_miss(system)
        rows = []
        for index, code in enumerate(query.codes):
            hints: list[str] = []
            override_ranges = _select_ranges([matches.get(index) for matches in override_matches], hints)
            ranges = _select_ranges([matches.get(index) for matches in vocabulary_matches], hints)
            if override_ranges:
                ranges = _apply_override(override_ranges[0], ranges)
            elif not ranges:
                hint = describe_malformed_code(code, system.vocabulary_ids) or "; ".join(hints) or default_hint
                ranges = [DayRange(0, [Target(hint=hint)])]
            elif hints:
                ranges = [_prepend_hints(days, hints) for days in ranges]
            for source_concept_id, targets, first_day, last_day in ranges:
                rows += [(index, first_day, last_day, source_concept_id, *target) for target in targets]
        columns = list(zip(*rows, strict=True)) or None
        return pl.DataFrame(columns, TARGET_SCHEMA, orient="col").sort(TARGET_SCHEMA.names())

    def validate_system(self, system: CodeSystem, vocabulary: Vocabulary | None) -> None:
        """Add a warning for each vocabulary of `system` that has no concepts.

        Raises:
            CodeSystemError: A vocabulary id is unknown, or the file of relationships that it needs is missing.
        """
        indexed_ids, source_ids = self._list_indexed_ids(), self._list_source_ids(system)
        for name in system.vocabulary_ids:
            is_indexed = find_vocabulary_id(name, indexed_ids)
            if not is_indexed and find_vocabulary_id(name, source_ids):
                continue
            if not is_indexed:
                known_ids = [*(vocabulary.list_ids("vocabulary") if vocabulary else ()), *WELL_KNOWN_VOCABULARY_IDS]
                if not (known_id := find_vocabulary_id(name, known_ids)):
                    suggestion = suggest_name(name, dict.fromkeys([*source_ids, *indexed_ids, *known_ids]))
                    raise CodeSystemError(f"unknown `vocabulary_id` '{name}'. {suggestion}", system)
                self._system_warnings.append(
                    f"The vocabulary {vocabulary.directory} has no {known_id} concepts, so those codes get concept 0 "
                    f"unless a concept map lists them. Select {known_id} when you download it from Athena."
                    if vocabulary
                    else f"`vocabulary` is not set, so {known_id} codes get concept 0 unless a concept map lists them."
                )
            if vocabulary and "concept_relationship" not in vocabulary.files:
                if is_database_export(vocabulary.directory):
                    raise CodeSystemError(
                        "the schema that `vocabulary` names has no table `concept_relationship` with rows, which a "
                        f"lookup in '{name}' needs. Load that table.",
                        system,
                    )
                raise CodeSystemError(
                    f"the vocabulary {vocabulary.directory} has no CONCEPT_RELATIONSHIP.csv, which a lookup in "
                    f"'{name}' needs. Unzip all of Athena's files there.",
                    system,
                )

    def _match_values(self, query: CodeQuery, system: CodeSystem) -> dict[int, CodeMatch | InputError]:
        if not system.values:
            return {}
        ids_by_code: dict[str, set[int]] = defaultdict(set)
        for code, concept_id in system.values:
            ids_by_code[code.strip()].add(concept_id)
        # A listed `123` also matches `123.0`, unless a decimal code could mean something else.
        has_decimal_codes = any(map(DECIMAL_CODE.match, ids_by_code))
        ids_by_index = {}
        for index, code in enumerate(query.codes):
            candidates = [spelling for spelling in (code, code.removesuffix(".0")) if spelling in ids_by_code]
            if candidates and (matches := match_code(code, candidates, system.vocabulary_ids, has_decimal_codes)):
                ids_by_index[index] = ids_by_code[matches[0]]
        concept_ids = set[int]().union(*ids_by_index.values())
        concepts = self._concept_index.get_concepts(concept_ids) if self._concept_index else {}

        def create_target(concept_id: int) -> Target:
            if not concept_id:
                return Target(hint="mapped to concept 0 in `value_mappings`")
            return Target(concept_id, concepts[concept_id].domain_id if concept_id in concepts else None)

        return {
            index: CodeMatch([DayRange(0, list(map(create_target, ids)))], True) for index, ids in ids_by_index.items()
        }

    def _describe_miss(self, system: CodeSystem) -> str:
        """Return the hint for a code that is nothing like any code of `system`."""
        indexed_ids, source_ids = self._list_indexed_ids(), self._list_source_ids(system)
        locations, absent_ids = [f"the concept map {name}" for name in system.concept_maps], []
        for name in system.vocabulary_ids:
            if indexed_id := find_vocabulary_id(name, indexed_ids):
                locations.append(f"the vocabulary {indexed_id}")
            elif self._code_index and not find_vocabulary_id(name, source_ids):
                absent_ids.append(name)
        hints = [f"not in {' or '.join(locations)}"] if locations else []
        hints += [f"the vocabulary has no {name} concepts" for name in absent_ids]
        return "; ".join(hints) or "not in `value_mappings`"

    def _list_indexed_ids(self) -> list[str]:
        return self._code_index.vocabulary_ids if self._code_index else []

    def _list_source_ids(self, system: CodeSystem) -> list[str]:
        return [name for path in system.concept_maps for name in self._concept_maps[path].source_vocabulary_ids]


def create_resolver(vocabulary: Vocabulary | None, systems: Sequence[CodeSystem], ledger: Ledger) -> VocabularyResolver:
    """Return the resolver for `systems`, after building any missing index of the vocabulary or of a concept map.

    Raises:
        CodeSystemError: A system names an unknown vocabulary or an unreadable file, or needs a missing vocabulary.
        InputError: A vocabulary file or a concept map is invalid.
    """
    for system in systems:
        if system.vocabulary_ids and not (vocabulary or system.concept_maps):
            raise CodeSystemError(
                "`vocabulary_id` needs a vocabulary. Set `vocabulary` to the directory of Athena's files, "
                "or give the lookup a `concept_map`.",
                system,
            )
    system_by_map = _find_concept_maps(systems, ledger)
    has_codes = any(system.vocabulary_ids or system.concept_maps for system in systems)
    # The code index comes first, because one pass over the concepts then builds both.
    code_index = open_code_index(vocabulary) if vocabulary and has_codes else None
    concept_index = vocabulary.open_concept_index() if vocabulary and systems else None

    def build_map_index(name: str) -> IndexContent:
        return ConceptMapBuilder(name, concept_index, code_index).build_index()

    concept_maps = {}
    for name, system in system_by_map.items():
        cache_name = compute_digest(name, vocabulary and ledger.get_relative_path(vocabulary.directory))[:16]
        cache = IndexCache(ledger, ledger.directory / "concept_maps" / cache_name, Path(name))
        get_digest = partial(compute_lookup_version, vocabulary, [system._replace(concept_maps=(name,))], ledger)
        concept_maps[name] = ConceptMap(name, cache.get_or_build("codes", get_digest, partial(build_map_index, name)))
    resolver = VocabularyResolver(concept_index, code_index, concept_maps)
    for system in systems:
        resolver.validate_system(system, vocabulary)
    return resolver


def compute_lookup_version(vocabulary: Vocabulary | None, systems: Sequence[CodeSystem], ledger: Ledger) -> str:
    """Return a digest of the files and the code on which the results for `systems` depend. Nothing is built.

    Raises:
        CodeSystemError: A concept map cannot be read.
    """
    map_digests = {name: ledger.get_file_digest(Path(name)) for name in sorted(_find_concept_maps(systems, ledger))}
    return compute_digest(RESOLVER_VERSION, READER_VERSION, vocabulary and vocabulary.get_mapping_digest(), map_digests)


def _find_concept_maps(systems: Sequence[CodeSystem], ledger: Ledger) -> dict[str, CodeSystem]:
    """Return the first system that names each concept map, after checking that its file is readable."""
    system_by_map: dict[str, CodeSystem] = {}
    for system in systems:
        for name in system.concept_maps:
            try:
                ledger.get_file_digest(Path(name))
            except OSError as error:
                message = f"cannot read the concept map {format_os_error(error)}. Correct `concept_map`."
                raise CodeSystemError(message, system) from None
            system_by_map.setdefault(name, system)
    return system_by_map


def _select_ranges(matches: Sequence[CodeMatch | InputError | None], hints: list[str]) -> list[DayRange]:
    """Return the ranges of the first final match, or else of the first that has any. Near misses extend `hints`."""
    ranges: list[DayRange] = []
    for match in matches:
        if isinstance(match, InputError):
            raise match
        if match:
            if match.is_final:
                return match.ranges
            ranges = ranges or match.ranges
            if match.hint:
                hints.append(match.hint)
    return ranges


def _apply_override(override: DayRange, vocabulary_ranges: list[DayRange]) -> list[DayRange]:
    """Return the targets of `override` with the vocabulary's source concepts, where it has them."""
    return [
        days._replace(source_concept_id=days.source_concept_id or override.source_concept_id, targets=override.targets)
        for days in vocabulary_ranges
    ] or [override]


def _prepend_hints(days: DayRange, hints: list[str]) -> DayRange:
    if not (hint := days.targets[0].hint):
        return days
    return days._replace(targets=[Target(hint="; ".join([*hints, hint]))])
