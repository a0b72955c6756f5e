"""The tables of snapshots and dataset steps, with their metadata and their charts."""

import logging
from contextlib import suppress
from typing import TYPE_CHECKING

from carrot.errors import CarrotError
from carrot.extract.urls import redact_url
from carrot.transform.datasets.dvc import DvcFile
from carrot.transform.datasets.metadata import Metadata
from carrot.transform.datasets.storage import DatasetDirectory
from carrot.transform.datasets.uris import StepUri
from carrot.web.data_dictionary import ColumnEntry, DataDictionary, TableEntry

if TYPE_CHECKING:
    from carrot.web.charts import Chart

log = logging.getLogger(__name__)


def add_dataset_lineage(uri: StepUri, dependencies: list[StepUri], dictionary: DataDictionary) -> None:
    """Add the tables of the step `uri`, each derived from every table of `dependencies`.

    A step is Python code that carrot does not analyze, so there is no lineage between columns.
    """
    tables, dataset = get_or_add_dataset_tables(uri, dictionary), DatasetDirectory(uri.output_path)
    for table in tables:
        table.asset_keys.append(str(uri))
        for dependency in dependencies:
            for source in get_or_add_dataset_tables(dependency, dictionary):
                table.add_dependency(source)
    with suppress(CarrotError):
        if uri.is_snapshot:
            _set_description_and_reference(tables[0], DvcFile(uri).metadata)
            return
        for table, table_name in zip(tables, dataset.table_names, strict=False):
            table_metadata = dataset.read_table_metadata(table_name)
            table.primary_key = table_metadata.get("primary_key", [])
            _set_description_and_reference(table, dataset.read_index() | table_metadata)
            for column_name, column_metadata in table_metadata.get("fields", {}).items():
                _set_description_and_reference(dictionary.get_or_add_column(table, column_name), column_metadata)


def get_or_add_dataset_tables(uri: StepUri, dictionary: DataDictionary) -> list[TableEntry]:
    """Return the entries of a step's tables. A dataset that is not built yet has one entry for all its tables."""
    if uri.is_snapshot:
        return [dictionary.get_or_add_table(str(uri.output_path), "file")]
    names = [f"{uri.catalog_path}/{table_name}" for table_name in DatasetDirectory(uri.output_path).table_names]
    return [dictionary.get_or_add_table(name, f"{uri.channel} table") for name in names or [uri.catalog_path]]


def build_dataset_charts(uri: StepUri) -> dict[str, list[Chart]]:
    """Chart each variable of a public, redistributable grapher dataset. Return the charts by table entry name."""
    dataset = DatasetDirectory(uri.output_path)
    index = dataset.read_index() if uri.channel == "grapher" and dataset.table_names else {}
    if not index.get("is_public") or index.get("non_redistributable"):
        return {}
    # These import Polars.
    from carrot.transform.datasets.grapher_variables import read_variables
    from carrot.web.charts import build_chart

    charts: dict[str, list[Chart]] = {}
    try:
        for variable in read_variables(dataset):
            charts.setdefault(f"{uri.catalog_path}/{variable.table_name}", []).append(build_chart(variable))
    except CarrotError as error:
        log.warning("Cannot draw the charts of %s: %s", uri, error)
    return charts


def _set_description_and_reference(entry: TableEntry | ColumnEntry, metadata: Metadata) -> None:
    """Set the `description` and the `reference` of `entry` from `metadata`."""
    origins = metadata.get("origins", [])
    producers = ", ".join(dict.fromkeys(origin["producer"] for origin in origins))
    licences = ", ".join(str(licence.get("name", "")) for licence in metadata.get("licenses", ()))
    details = {"Unit": metadata.get("unit"), "Source": producers, "Licence": licences}
    sentences = [metadata.get("title"), metadata.get("description")]
    sentences += [f"{label}: {value}" for label, value in details.items() if value]
    entry.description = " ".join(f"{str(sentence).strip().rstrip('.')}." for sentence in sentences if sentence)
    entry.reference = next((redact_url(origin["url_main"]) for origin in origins if origin.get("url_main")), "")
