"""The codec of stored formats, and the literals that stored fingerprints hold."""

from pathlib import Path

import pytest
from pydantic import create_model

from carrot.config.connections import BclinkOutput, DatabaseOutput, IniSection
from carrot.engine.context import Outcome
from carrot.engine.ledger import RunRecord
from carrot.engine.plugins import get_code_version
from carrot.engine.stored_models import deserialize_stored, parse_stored, serialize_stored
from carrot.errors import CarrotError
from carrot.extract.hooks.task import HookTask
from carrot.load.bclink.client import PendingUpload
from carrot.load.reconciliation import LoadManifest
from carrot.omop.database_source import DatabaseInputTask
from carrot.omop.task import OmopTask
from carrot.omop.vocabulary.database_export import VocabularyExportTask
from carrot.omop.warehouse_table import OmopTableTask
from carrot.pipeline.omop_assets import _compute_output_digest
from carrot.pipeline.task_registry import BUILT_IN_TASKS, import_task_class

# By task type. Ledgers hold these values, so they never change.
FINGERPRINT_IDS = {
    "url_file_download": "Download",
    "shell_command": "Command",
    "file_to_table": "FileToTable",
    "sql": "Query",
    "table_to_file": "TableToFile",
    "model": "ModelTask",
    "gridmet": "Gridmet",
    "census_shapes": "CensusShapes",
    "zonal_statistics": "ZonalStatistics",
    "socrata": "SocrataTask",
    "census_catalog": "CensusCatalog",
    "census_variables": "CensusVariables",
    "census": "CensusTask",
    "snapshot": "SnapshotTask",
    "dataset_step": "StepTask",
    "grapher": "GrapherTask",
}


def test_fingerprint_id_each_task_type_is_frozen():
    assert {name: get_code_version(import_task_class(path)) for name, path in BUILT_IN_TASKS.items()} == FINGERPRINT_IDS


@pytest.mark.parametrize(
    ("task_class", "expected"),
    [
        (OmopTableTask, "OmopTable"),
        (HookTask, "b44679160fdd1723222927f633f5e31e"),
        (DatabaseInputTask, "d079b41701261b32c1df90c2f469ffd1"),
        (VocabularyExportTask, "VocabularyExport"),
        (OmopTask, "269248252a90efddb263952947c79c95"),
    ],
)
def test_fingerprint_id_omop_pipeline_task_is_frozen(task_class, expected):
    assert task_class.fingerprint_id == expected


def test_fingerprint_id_custom_subclass_of_built_in_task_is_its_class_name():
    base = import_task_class(BUILT_IN_TASKS["url_file_download"])
    assert get_code_version(create_model("Mirror", __base__=base)) == "Mirror"


@pytest.mark.parametrize(
    ("output_class", "settings", "expected"),
    [
        (BclinkOutput, {"cache": "cache"}, "59e443a969f3683a70dc74c73a222a29"),
        (DatabaseOutput, {"database": "postgresql://db.invalid/a"}, "74e6f06c516c8c67cce6dc502217a437"),
        (DatabaseOutput, {"database": IniSection(connection_name="main")}, "a570c866befc1f962885d2931278741c"),
    ],
)
def test_digest_output_each_database_kind_is_frozen(output_class, settings, expected):
    # The digest covers every attribute name, such as `schema_name`, even if its field has the default value.
    assert _compute_output_digest(output_class(**settings)) == expected


def test_deserialize_stored_pending_upload_keeps_keys():
    content = '{"table": "person", "file": "a.tsv", "earlier_jobs": ["1"], "is_queued": true}'
    assert serialize_stored(deserialize_stored(PendingUpload, content, "loads.json")) == content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 2}', "newer carrot"),
        ('{"format": 1, "unknown": 1}', "damaged"),
        ('{"format": 1, "tables": {"a": {"table": "a", "unknown": 1}}}', "damaged"),
        ("{}", "damaged"),
        ("[", "damaged"),
    ],
)
def test_deserialize_stored_invalid_content_raises(content, message):
    with pytest.raises(CarrotError, match=message):
        deserialize_stored(LoadManifest, content, "loads.json", max_version=1)


def test_run_record_non_utf8_path_and_custom_values_round_trip():
    outcome = Outcome({"path": Path("a"), "codes": {1}}, [[["share"], [0.5], [None]]], ["\udcff"])
    record = RunRecord({"\udcff.csv": "digest"}, "\udcff", 1.5, outcome.serialize_fields())
    stored_record = deserialize_stored(RunRecord, serialize_stored(record), "ledger")
    assert stored_record == record
    assert parse_stored(Outcome, stored_record.outcome) == Outcome(
        {"path": "a", "codes": "{1}"}, outcome.tables, outcome.warnings
    )
