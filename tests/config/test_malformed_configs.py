"""A randomly corrupted config either loads or raises a `ConfigError` that names the file."""

from pathlib import Path
from tempfile import TemporaryDirectory

from hypothesis import given, settings
from hypothesis import strategies as st

from carrot.config.loader import load_config
from carrot.errors import ConfigError

CONFIG_LINES = """\
settings:
  clean: false
  quiet_seconds: 2
  state_dir: state
extract: &hook
  bash: cp a b
load: &local
  output: omop
  merge_output: true
transform:
  settings: &shared
    rules: rules.json
    encoding: cp1252
    date_order: dmy
    na_values: [NA, '-']
    age_reference_date: 2024-03-21
  data:
    - input: dumps/d1
      <<: [*shared, *local]
      cdm_version: 5.3
      csv_separator: comma
      number_of_rows_per_chunk: auto
      cdm_source: {cdm_holder: Trust}
      indexing_conf: {person: 10}
      person_id_map: {path: old.tsv, tool: carrot-cdm}
    - input: dumps/d2
      <<: *shared
      output:
        database: site.duckdb
        schema: cdm
        tables: {person: people}
    - input: dumps/d3
      <<: *shared
      output:
        cache: cache
        bclink:
          dry_run: true
""".splitlines()
VALUES = st.sampled_from(
    [
        *("", "~", "''", "[]", "{}", "[[a]]", "[~]", "{a: {b: c}}", "{? [a]: b}", "-1", "1e999"),
        *("nan", "9" * 5000, "²", "2024-02-30", "*local", "*shared", "*hook", "*none", "&x [*x]"),
        *("!!binary x", "!tag x", "|", "${NO_SUCH_NAME}", "~nobody/x", '"\\0"', '"\\ud800"', "hex"),
        *("postgresql://[", "a: b", "/", "é"),
    ]
)
LINE_INDICES = st.integers(0, len(CONFIG_LINES) - 1)
TYPOS = st.text(":-#&*!|>'\"%@`[]{},? \t\r\n\0\x85\u00a0\u2028\ufeffa", max_size=3)


def collect_config_errors(lines):
    with TemporaryDirectory() as directory:
        path = Path(directory, "site.yml")
        path.write_bytes("\n".join(lines).encode())
        try:
            assert load_config(path).omop_items
        except ConfigError as error:
            return error.messages
    return []


def test_load_config_unmodified_config_has_no_errors():
    assert collect_config_errors(CONFIG_LINES) == []


@settings(max_examples=300)
@given(st.dictionaries(LINE_INDICES, VALUES, min_size=1, max_size=2))
def test_load_config_arbitrary_value_loads_or_names_file(value_by_line):
    lines = [
        f"{line.partition(':')[0]}: {value_by_line[index]}" if index in value_by_line else line
        for index, line in enumerate(CONFIG_LINES)
    ]
    assert all("site.yml" in message for message in collect_config_errors(lines))


@settings(max_examples=200)
@given(LINE_INDICES, st.integers(0, 30), st.integers(0, 8), TYPOS)
def test_load_config_arbitrary_typo_loads_or_names_file(line_index, column, deleted_length, typo):
    lines = list(CONFIG_LINES)
    lines[line_index] = lines[line_index][:column] + typo + lines[line_index][column + deleted_length :]
    assert all("site.yml" in message for message in collect_config_errors(lines))
