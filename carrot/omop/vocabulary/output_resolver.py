"""Creates the resolver of an output's code lookups, and locates its errors in the config."""

from carrot.engine.ledger import Ledger
from carrot.errors import ConfigError
from carrot.omop.dumps.discovery import OmopInput
from carrot.omop.mapping.compiled_rules import CompiledRules
from carrot.omop.rules.config_locations import find_vocabulary_location
from carrot.omop.rules.model import CodeSystem
from carrot.omop.vocabulary.index import Vocabulary
from carrot.omop.vocabulary.resolver import CodeSystemError, VocabularyResolver, compute_lookup_version, create_resolver


def create_output_resolver(
    input_rules: list[tuple[OmopInput, CompiledRules]], vocabulary: Vocabulary | None, ledger: Ledger
) -> tuple[VocabularyResolver, str] | None:
    """Return the resolver and the version of its files, or None if the output has no code lookup.

    Raises:
        ConfigError: A lookup names an unknown vocabulary, or a concept map is invalid.
        InputError: A file of the vocabulary is invalid.
    """
    rules_by_system: dict[CodeSystem, CompiledRules] = {
        system: rules
        for _, rules in input_rules
        for systems in rules.summary.code_systems.values()
        for system in systems
    }
    if not (systems := list(rules_by_system)):
        return None
    try:
        return create_resolver(vocabulary, systems, ledger), compute_lookup_version(vocabulary, systems, ledger)
    except CodeSystemError as error:
        rules = rules_by_system[error.system]
        # Another lookup may name the valid ids of the same list on an earlier line.
        all_ids = error.system.vocabulary_ids
        quoted_ids = [name for name in all_ids if f"`vocabulary_id` '{name}'" in str(error)]
        location = find_vocabulary_location(rules.options.sources, quoted_ids or all_ids) or rules.location
        raise ConfigError(f"{location}: {error}") from None
