"""Decides which source files a new vocabulary release or an edited concept map affects.

Mapping stores each file's distinct codes, with a digest of their targets. The file is mapped again only if resolving
those codes now gives another digest. The records of a missing file cannot change, so it is marked as outdated.
"""

from dataclasses import dataclass, field

from carrot.errors import InputError
from carrot.omop.dumps.identity import DumpMatch
from carrot.omop.mapping.code_resolver import CodeResolver
from carrot.omop.mapping.code_table import compute_targets_digest
from carrot.omop.mapping.compiled_rules import CompiledRules
from carrot.omop.rules.model import CodeSystem
from carrot.omop.state.catalog import MappingResult, OutputCatalog
from carrot.omop.state.store import ContentStore


@dataclass
class LookupChecker:
    """Compares stored results with `resolver`, whose vocabulary and concept maps have the digest `version`."""

    store: ContentStore
    resolver: CodeResolver
    version: str
    # By file of codes and systems. Many dumps have the same codes.
    _digests: dict[tuple[str, tuple[CodeSystem, ...]], str] = field(default_factory=dict)

    def mark_present_sources(self, matches: list[DumpMatch]) -> None:
        """Fill `DumpMatch.outdated_keys`, and record the current version in the sources that are not affected."""
        for match in matches:
            dump = match.discovered
            stale_keys = match.find_stale_sources()
            for key, source in match.stored_sources.items() if dump.is_usable else ():
                systems = dump.rules.summary.code_systems.get(dump.table_keys[key])
                if systems and key not in stale_keys and not self._update_version(source.mapping_result, systems):
                    match.outdated_keys.add(key)

    def mark_missing_sources(self, catalog: OutputCatalog, all_rules: list[CompiledRules]) -> None:
        """Set `has_outdated_targets` for each missing source whose plan is one of `all_rules`."""
        systems_by_plan = {
            rules.summary.sources[key][1]: systems
            for rules in all_rules
            for key, systems in rules.summary.code_systems.items()
        }
        for _, source in catalog.iter_sources():
            if source.is_present:
                source.has_outdated_targets, source.checked_lookup_version = False, ""
            elif source.checked_lookup_version != self.version and source.plan_digest in systems_by_plan:
                is_current = self._update_version(source.mapping_result, systems_by_plan[source.plan_digest])
                source.has_outdated_targets, source.checked_lookup_version = not is_current, self.version

    def _update_version(self, result: MappingResult, systems: list[CodeSystem]) -> bool:
        """Return whether the codes of `result` still have their targets. If so, give it the current version."""
        if result.lookup_version != self.version and result.codes_file:
            key = (result.codes_file, tuple(systems))
            if key not in self._digests:
                try:
                    self._digests[key] = compute_targets_digest(
                        self.store.load_table(result.codes_file), systems, self.resolver
                    )
                except InputError:
                    # Mapping the file reports the error, and fails only its dump.
                    self._digests[key] = ""
            if self._digests[key] == result.targets_digest:
                result.lookup_version = self.version
        return result.lookup_version == self.version
