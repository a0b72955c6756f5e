"""Parses and validates a config file into typed, immutable models.

- `loader`: the entry point (`load_config`), and the top-level `settings`.
- `yaml_loader`: YAML to plain values, with line numbers, size limits and `${NAME}` expansion.
- `base`: `ConfigModel`, the base of every model, and `ConfigReader`, which collects validation errors.
- `omop`, `omop_parser`: the models for an item of `transform.data`, and the parser of its alternative forms.
- `connections`: database and BCLink settings.
- `assets`, `checks`: the asset graph's sections, and an asset's data checks.
- `reader_options`, `reader_defaults`, `date_format`: the file reader's options. The last two do not import pydantic.

To add a config key, add a field to its model, with a docstring below it, and run `make reference`: the field docstrings
become docs/reference.md and the JSON Schema. Do not reorder fields, since stored fingerprints depend on their order.
"""
