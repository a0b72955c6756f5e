"""Dataset steps: staleness, imported modules, failures and private datasets."""

import json

import polars as pl
import pytest

from tests.support.daemon import Daemon
from tests.support.dataset_project import DVC_PATH, SNAPSHOT_URI

STEP_A, STEP_B, STEP_C = (f"garden/un/2024/{name}" for name in "abc")
SAVE_VALUE_TEMPLATE = "create_dataset(dest_dir, [pd.DataFrame({'k': [1], 'n': [%s]}).set_index('k')])"


def read_saved_value(dataset_project, step_path):
    return pl.read_ipc((dataset_project.directory / f"data/{step_path}/{step_path[-1]}.feather").read_bytes())[
        "n"
    ].item()


def test_step_edit_rebuilds_only_step_and_dependents(dataset_project):
    def build_steps():
        return [uri.removeprefix("data://") for uri in dataset_project.build_assets()]

    dataset_project.write_dag(
        {f"data://{STEP_A}": [SNAPSHOT_URI], f"data://{STEP_B}": [f"data://{STEP_A}"], f"data://{STEP_C}": None}
    )
    dataset_project.write(DVC_PATH, "meta: {source_name: UN}")
    dataset_project.write("data/snapshots/un/2024/pop.csv", "Pop table\n\ncode;n\nNA;1\n007;2\n")
    dataset_project.write_step(STEP_A, "create_dataset(dest_dir, paths.load_dependency('pop').read())")
    dataset_project.write_step(STEP_B, SAVE_VALUE_TEMPLATE % "' '.join(paths.load_dependency('a').read()['code'])")
    dataset_project.write(f"etl/steps/data/{STEP_C}/parts.py", "N = 3")
    dataset_project.write(
        f"etl/steps/data/{STEP_C}/__init__.py",
        "import pandas, carrot.datasets\nfrom .parts import N\n"
        "def run(): "
        "carrot.datasets.PathFinder().create_dataset({'c': pandas.DataFrame({'n': [N]})})",
    )
    assert len(build_steps()) == 4
    assert (read_saved_value(dataset_project, STEP_B), read_saved_value(dataset_project, STEP_C), build_steps()) == (
        "NA 007",
        3,
        [],
    )

    dataset_project.write(DVC_PATH, dataset_project.read_text(DVC_PATH).replace("UN", "WHO"))
    assert build_steps() == [STEP_A, STEP_B]
    assert json.loads(dataset_project.read_text(f"data/{STEP_B}/index.json"))["sources"] == [{"name": "WHO"}]
    dataset_project.write(f"etl/steps/data/{STEP_B}.meta.yml", "dataset: {title: 2024, sources: [{name: Us}]}")
    dataset_project.write(f"etl/steps/data/{STEP_C}/parts.py", "N = 4")
    assert (build_steps(), read_saved_value(dataset_project, STEP_C)) == ([STEP_B, STEP_C], 4)
    [origin] = json.loads(dataset_project.read_text(f"data/{STEP_B}/b.meta.json"))["fields"]["n"]["origins"]
    assert origin["producer"] == "Us"
    (dataset_project.directory / f"data/{STEP_B}/b.feather").unlink()
    assert build_steps() == [STEP_B]


def test_step_failure_keeps_previous_dataset_and_unmanaged_files(dataset_project):
    dataset_project.write_dag({f"data://{STEP_A}": None})
    assert "there is no etl/steps/data/garden/un/2024/a.py" in dataset_project.run_for_error()
    dataset_project.write_step(STEP_A, SAVE_VALUE_TEMPLATE % 1)
    dataset_project.run()
    dataset_project.write_step(STEP_A, f"{SAVE_VALUE_TEMPLATE % 2}\nprint('cell 1')\nint('cell 2')")
    message = dataset_project.run_for_error()
    assert "ValueError at etl/steps/data/garden/un/2024/a.py:8." in message and "cell" not in message
    assert "cell 2" in dataset_project.read_text(message.rpartition("See ")[2].removesuffix(" for details."))
    dataset_project.write(f"data/{STEP_A}/notes.txt", "mine")
    assert "Cannot overwrite data/garden/un/2024/a/notes.txt" in dataset_project.run_for_error()
    assert read_saved_value(dataset_project, STEP_A) == 1


@pytest.mark.parametrize(
    ("body", "metadata_yaml", "expected_message"),
    [
        ("pass", "", "saved no dataset"),
        ("import os; os._exit(3)", "", "its process ended with status 3"),
        ("paths.load_dependency('b')", "", "has no dependency 'b'"),
        ("create_dataset(dest_dir, {'My Table': pd.DataFrame()})", "", "Write 'my_table'"),
        ("create_dataset(dest_dir, pd.DataFrame({'A b': [], 'a-b': []}))", "", "as 'A b' does"),
        ("create_dataset(dest_dir, pd.DataFrame({'k': [1, 1]}).set_index('k'))", "", "1 rows have a duplicate key"),
        ("create_dataset(dest_dir, pd.DataFrame({'k': [1, 'x']}))", "", "column k"),
        (
            SAVE_VALUE_TEMPLATE % 1,
            "tables: {a: {variables: {nn: {unit: m}}}}",
            "'nn', which a lacks. Did you mean 'n'?",
        ),
        (
            "harmonize_countries(pd.DataFrame({'country': ['Narnia']}), paths.country_mapping_path)",
            "",
            "a.countries.json does not map 'Narnia'",
        ),
    ],
)
def test_step_invalid_code_or_metadata_error_names_cause(dataset_project, body, metadata_yaml, expected_message):
    dataset_project.write_dag({f"data://{STEP_A}": None})
    dataset_project.write_step(STEP_A, body)
    dataset_project.write(f"etl/steps/data/{STEP_A}.meta.yml", metadata_yaml)
    assert expected_message in dataset_project.run_for_error()
    assert not (dataset_project.directory / "data" / STEP_A).exists()


def test_daemon_edit_of_shared_module_rebuilds_step(dataset_project):
    dataset_project.write_dag({f"data://{STEP_A}": None})
    dataset_project.write_step(STEP_A, "import shared\n" + SAVE_VALUE_TEMPLATE % "shared.N")
    dataset_project.write("etl/steps/data/garden/un/2024/shared.py", "N = 1")
    daemon = Daemon(dataset_project)
    try:
        daemon.start()
        daemon.wait_until(lambda: read_saved_value(dataset_project, STEP_A) == 1)
        dataset_project.write("etl/steps/data/garden/un/2024/shared.py", "N = 2")
        daemon.wait_until(lambda: read_saved_value(dataset_project, STEP_A) == 2)
    finally:
        daemon.kill()


def test_step_private_snapshot_gives_private_dataset_without_chart(dataset_project):
    grapher_step = "grapher/un/2024/a"
    dataset_project.write_dag({f"data://{STEP_A}": [SNAPSHOT_URI], f"data://{grapher_step}": [f"data://{STEP_A}"]})
    dataset_project.write(DVC_PATH, "meta: {source_name: UN, is_public: false}")
    dataset_project.write("data/snapshots/un/2024/pop.csv", "country,year,sex,n\nPeru,2000,男,1\nPeru,2000,女,5\n")
    dataset_project.write_step(
        STEP_A,
        """table = paths.load_dependency('pop').read()
table['n'] = pd.cut(table['n'], [0, 2, 9])
create_dataset(dest_dir, table.set_index(['country', 'year', 'sex']))""",
    )
    dataset_project.write(
        f"etl/steps/data/{STEP_A}.meta.yml",
        "definitions: {common: {display: {a: 1}}}\ntables: {a: {variables: {n: {title: N, unit: , display: {b: 2}}}}}",
    )
    dataset_project.write_step(grapher_step, "create_dataset(dest_dir, paths.load_dependency('a')['a'])")
    dataset_project.run("--grapher")
    assert dataset_project.read_rows("grapher.datasets", "is_private") == [(True,)]
    assert dataset_project.read_column("grapher.data_values", "text_value") == ["(0, 2]", "(2, 9]"]
    assert dataset_project.read_column("grapher.variables", "display") == ['{"a": 1, "b": 2}'] * 2
    dataset_project.run("docs", "--output", "site")
    assert not list(dataset_project.directory.glob("site/table-*.svg"))


def test_step_transitive_import_edit_rebuilds_only_importers(dataset_project):
    dataset_project.write_dag({f"data://{STEP_A}": None, f"data://{STEP_C}": None})
    dataset_project.write_step(STEP_A, "from lib import rates\n" + SAVE_VALUE_TEMPLATE % "rates.FACTOR")
    dataset_project.write_step(STEP_C, SAVE_VALUE_TEMPLATE % 0)
    dataset_project.write("lib/rates.py", "from .constants import FACTOR")
    dataset_project.write("lib/constants.py", "from . import rates\nFACTOR = 1")
    dataset_project.run()
    dataset_project.write("lib/unused.py", "FACTOR = 9")
    assert dataset_project.build_assets() == []
    dataset_project.write("lib/constants.py", "FACTOR = 2")
    assert (dataset_project.build_assets(), read_saved_value(dataset_project, STEP_A)) == ([f"data://{STEP_A}"], 2)


def test_daemon_edit_of_newly_imported_module_rebuilds_step(dataset_project):
    dataset_project.write_dag({f"data://{STEP_A}": None})
    dataset_project.write_step(STEP_A, SAVE_VALUE_TEMPLATE % 0)
    dataset_project.write("constants.py", "FACTOR = 1")
    daemon = Daemon(dataset_project)
    try:
        daemon.start()
        daemon.wait_until(lambda: read_saved_value(dataset_project, STEP_A) == 0)
        dataset_project.write_step(STEP_A, "import constants\n" + SAVE_VALUE_TEMPLATE % "constants.FACTOR")
        daemon.wait_until(lambda: read_saved_value(dataset_project, STEP_A) == 1)
        dataset_project.write("constants.py", "FACTOR = 2")
        daemon.wait_until(lambda: read_saved_value(dataset_project, STEP_A) == 2)
    finally:
        daemon.kill()


def test_create_dataset_converts_string_metadata_to_bool_and_int(dataset_project):
    dataset_project.write_dag({f"data://{STEP_A}": None})
    dataset_project.write_step(STEP_A, SAVE_VALUE_TEMPLATE % 1)
    dataset_project.write(
        f"etl/steps/data/{STEP_A}.meta.yml",
        "definitions: {digits: 2, common: {display: {numDecimalPlaces: '{definitions.digits}'}}}\n"
        "dataset: {is_public: 'false'}",
    )
    dataset_project.run()
    table_metadata = json.loads(dataset_project.read_text(f"data/{STEP_A}/a.meta.json"))
    assert table_metadata["dataset"]["is_public"] is False
    assert table_metadata["fields"]["n"]["display"] == {"numDecimalPlaces": 2}
