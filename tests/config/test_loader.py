"""Loading a config: anchors, environment variables and error messages."""

from pathlib import Path

import pytest

from carrot.config.loader import load_config
from carrot.errors import ConfigError
from tests.support.rules import write_clinic

MINIMAL_CONFIG = "transform:\n  data:\n    - input: dumps/d1\n      rules: rules.json\n      output: omop\n"
MERGED_ANCHORS = """
settings:
  listen_for_changes: false
load: &load-local
  output: omop/
  merge_output: true
transform:
  settings: &settings
    rules: rules.json
  data:
    - input: dumps/d1/
      <<: *settings
      <<: *load-local
      number_of_rows_per_chunk: 10000
"""
NESTED_OUTPUT = """
load: &load-local
  output: omop/
  merge_output: true
transform:
  settings: &settings
    output: *load-local
    rules: rules.json
  data:
    - input: dumps/d1/
      <<: *settings
"""


@pytest.mark.parametrize("text", [MERGED_ANCHORS, NESTED_OUTPUT], ids=["merge keys", "nested output"])
def test_load_config_resolves_anchors_and_merge_keys(project, text):
    write_clinic(project).write("config.yml", text)
    project.run()
    assert (project.output / "condition_occurrence.tsv").read_text().count("\n") == 3


def test_load_config_keeps_scalars_as_text_and_expands_variables(project, monkeypatch):
    monkeypatch.setenv("SITE", "north")
    text = MINIMAL_CONFIG.replace("dumps/d1", "${SITE}/2024").replace("omop", "010")
    item = load_config(project.write("c.yml", text + "      ignore_case: [no]\n")).omop_items[0].item
    assert (item.input, item.output, item.ignore_case) == (Path("north/2024"), Path("010"), ("no",))


def test_load_config_reports_all_errors_with_line_numbers(project):
    text = MINIMAL_CONFIG + "      merge_ouput: true\n      format_level: 7\n      db: x\nsetings: {}\n"
    with pytest.raises(ConfigError) as raised:
        load_config(project.write("c.yml", text))
    messages = sorted(message.removeprefix(f"{project.directory}/") for message in raised.value.messages)
    assert messages[0] == "c.yml:6: unknown key 'merge_ouput'. Did you mean 'merge_output'?"
    assert messages[1].startswith("c.yml:7: 'format_level' must be less than or equal to 2")
    assert messages[2].startswith("c.yml:8: 'db' is not supported.")
    assert messages[3] == "c.yml:9: unknown key 'setings'. Did you mean 'settings'?"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "nothing to build"),
        (MINIMAL_CONFIG.replace("input: ", "input:\u00a0"), "config.yml:3: the line has a no-break space"),
        (MINIMAL_CONFIG + "      output_format: tsv\n      csv_separator: comma\n", "separated by tabs"),
        ("- a\n", "must be a mapping of `key: value` lines"),
        (MINIMAL_CONFIG + "      <<:*settings\n", "config.yml:6: a merge needs a space"),
        (MINIMAL_CONFIG + "      rules: other.json\n", "already set on line 4"),
        (MINIMAL_CONFIG.replace("rules.json", "${NO_SUCH_NAME}"), "NO_SUCH_NAME is not set"),
        (MINIMAL_CONFIG.replace("rules.json", "nowhere.json"), "nowhere.json: No such file"),
        (MINIMAL_CONFIG.replace("dumps/d1", "nowhere"), "config.yml:3: the input nowhere does not exist"),
        (MINIMAL_CONFIG.replace("omop", "rules.json"), "is a file"),
        (MINIMAL_CONFIG + "      encoding: klingon\n", "must name an encoding"),
        ("a: &a [*a]\n", "nested more than"),
        (
            MINIMAL_CONFIG + "      cdm_version: 5.3\n" + MINIMAL_CONFIG[19:] + "      cdm_version: 5.4\n",
            "'cdm_version' differs",
        ),
    ],
)
def test_invalid_config_exits_2_and_creates_no_files(project, text, message):
    write_clinic(project).write("config.yml", text)
    assert message in project.run(status=2).stderr
    assert not project.output.exists()
    assert not (project.directory / ".carrot").exists()


@pytest.mark.parametrize(
    ("extra_line", "expected_section"),
    [
        ("vocabulary: athena\n", "beside `rules`"),
        ("      state_dir: s\n", "under the top-level `settings`"),
        ("      time_zone: UTC\n", "into `input`"),
    ],
)
def test_load_config_misplaced_key_error_names_correct_section(project, extra_line, expected_section):
    with pytest.raises(ConfigError, match=f"config.yml:6: .* is in the wrong section. Move it {expected_section}"):
        load_config(project.write("config.yml", MINIMAL_CONFIG + extra_line))
