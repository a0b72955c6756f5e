"""Maps one source file to parts: the records that it produces in each CDM table, without surrogate ids.

Mapping depends only on that file and on its compiled rules. `carrot.omop.resolve` does everything that spans files.
This is the hot path of a build: no Python code may run per row, or per rule for each batch.

Once per rules file:
- `compiled_rules`: `CompiledRules` compiles lazily, and caches a summary in the ledger.
- `compiler`: compiles rule groups to a `SourcePlan`, using `concept_coverage`.
- `plan`: the data structures of a plan.

Once per source file:
- `file_mapper`: `map_file`, the entry point, and its variants for a query, many small files and a cluster.
- `format_inference`: date orders, decimal marks and other formats, which can require another pass.
- `diagnostics`: rejected rows, warnings and unmapped values.

Once per batch:
- `rule_matches`: matches rows with rules. `code_table` holds the targets of code lookups, from a `code_resolver`.
- `record_builder`: assembles records, using `record_dates`, `value_converter` and `row_records`.
- `column_cache`: evaluates column expressions. Implement a new operation there, and list it in `rules.model`.

Increment `compiler.MAPPER_VERSION` with any change that produces different records from the same file and rules.
"""
