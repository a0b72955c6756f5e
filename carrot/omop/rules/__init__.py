"""Parses a v1 or v2 rules file, and the config's `sources` key, into one rule model. No source data is read here.

- `model`: `RuleSet`, `RuleGroup` and `Rule`. Read it first.
- `loader`: `read_rules`, the entry point.
- `v1`, `v2`: a parser for each file format. A new format needs a parser that returns `RuleGroup`s, called by `loader`.
- `field_overrides`: the keys of a block, such as `field_mappings`, `value_mappings` and `record_key`.
- `code_lookups`, `events`, `references`: the keys `lookups`, `events` and `references`.
- `derived_records`, `computed_fields`: the keys of Carrot Mapper's NLP exports.
- `normalization`: defaults and consistency checks, applied to the groups of every format.
- `padded_values`: rule values that differ only by leading or trailing whitespace.
- `json_validation`: typed access to JSON nodes, and `RuleError`.
- `config_locations`: the config line of a setting under `sources`, for messages.

`carrot.omop.mapping` compiles the model and applies it to source files.
"""
