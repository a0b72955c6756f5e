"""A new OMOP state has the digests, keys, columns and texts that earlier releases gave it.

stored/names.json is the result of `read_feature_names` under release 0.5.0, and stored/names-0.6.0.json that of
`read_lookup_names` under 0.6.0. A difference means that existing projects would be remapped or misread, unless a
version number was raised on purpose. Neither file is written again: list such changes as `apply_release_0_6` does.
"""

import json
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pyarrow as pa
import pytest
import yaml

from tests.support.asset_project import AssetProject, make_sql_asset
from tests.support.omop_features import write_feature_project, write_second_dump
from tests.support.stored_lookups import write_lookup_project

STORED_DIRECTORY = Path(__file__).with_name("stored")
FEATURE_NAMES = json.loads((STORED_DIRECTORY / "names.json").read_text())
LOOKUP_NAMES = json.loads((STORED_DIRECTORY / "names-0.6.0.json").read_text())
# The keys that catalog format 4 appends to an object, by the object's last key in format 3.
FORMAT_4_KEYS = {
    "withdrawn_counts": " has_outdated_targets checked_lookup_version inputs",
    "published": " row_link_ids time_links",
    "erased_row_count": " values_without_field codes targets_digest lookup_version rows_filtered input_rows rows_in",
    "has_own_end": " has_person keyless_links",
}
ARROW_MAGIC = b"ARROW1"
# The settings of these assets contain no absolute path, so their digests are reproducible.
PINNED_ASSET_PREFIXES = ("omop", "asset omop/")


def iterate_key_lists(node):
    """Yield the keys of each non-empty JSON object in `node`, joined by spaces."""
    if isinstance(node, dict) and node:
        yield " ".join(node)
        node = list(node.values())
    if isinstance(node, list):
        for child in node:
            yield from iterate_key_lists(child)


def read_store_columns(store_directory):
    """Return the column and metadata names of the store's files, by file suffix."""
    names = defaultdict(set)
    for path in store_directory.iterdir():
        suffix_names, content = names[path.suffix], path.read_bytes()
        if content.startswith(ARROW_MAGIC):
            schema = pa.ipc.open_file(content).schema
            suffix_names.update(schema.names, map(bytes.decode, schema.metadata or ()))
    return {suffix: ", ".join(sorted(names[suffix])) for suffix in sorted(names)}


def read_part_schemas(store_directory):
    """Return the distinct schemas of the store's parts as text, with their types, record fields and metadata."""
    schemas = (pa.ipc.open_file(path.read_bytes()).schema for path in store_directory.glob("*.part"))
    return sorted(
        {
            ", ".join(
                [*(f"{field.name}: {field.type}" for field in schema), *map(str, sorted(schema.metadata.items()))]
            )
            for schema in schemas
        }
    )


def read_feature_names(directory):
    """Build the feature project in `directory`, and return the result of `build_and_read_names`."""
    asset_project = AssetProject(directory)
    write_feature_project(asset_project)
    write_second_dump(asset_project)
    count_asset = make_sql_asset("counts", "CREATE TABLE counts AS SELECT count(*) FROM omop.death")
    asset_project.define_assets(
        count_asset, transform=yaml.safe_load(asset_project.read_text("config.yml"))["transform"]
    )
    return build_and_read_names(asset_project)


def read_lookup_names(directory):
    """Build the lookup project in `directory`, and return the result of `build_and_read_names` and its part schemas."""
    write_lookup_project(asset_project := AssetProject(directory))
    names = build_and_read_names(asset_project)
    [store_directory] = directory.glob(".carrot/outputs/*/store")
    return names | {"part_schemas": read_part_schemas(store_directory)}


def build_and_read_names(asset_project):
    """Build `asset_project`, and return what must not change in its state."""
    directory, metadata = asset_project.directory, asset_project.run_for_results()["omop"]["metadata"]
    [state_directory] = directory.glob(".carrot/outputs/*")
    catalog = json.loads((state_directory / "catalogue.json").read_text())
    recovery_metadata = json.loads(asset_project.read_text("omop/.carrot-target/manifest.json"))["contents"]
    with closing(sqlite3.connect(directory / ".carrot/ledger.sqlite")) as ledger:
        cache_query = "SELECT name, value FROM memos WHERE name NOT LIKE 'sql %' ORDER BY name"
        cache_entries = dict(ledger.execute(cache_query))
        runs = ledger.execute("SELECT identity, record FROM runs ORDER BY identity").fetchall()
    sources = [source for dump in catalog["dumps"] for source in dump["sources"].values()]
    return {
        "plan_digests": {source["file"]: source["plan"] for source in sources},
        "settings_digests": [
            json.loads(record)["fingerprint"]["its settings"]
            for identity, record in runs
            if identity.startswith(PINNED_ASSET_PREFIXES)
        ],
        "catalog_keys": sorted(set(iterate_key_lists(catalog))),
        "notes_keys": sorted(set(iterate_key_lists(recovery_metadata))),
        "metadata_keys": " ".join(metadata),
        "store_columns": read_store_columns(state_directory / "store"),
        "vocabulary_files": sorted(path.name for path in directory.glob(".carrot/vocab*/*/*")),
        "cache_entries": cache_entries,
        "mapping_warnings": [text for source in sources for text in source["mapped"]["warnings"]],
        "reports": {path.name: path.read_text().splitlines() for path in sorted(directory.glob("omop/reports/*.tsv"))},
    }


def apply_release_0_6(names):
    """Return the `names` of release 0.5.0 with the deliberate changes of 0.6.0, which only adds keys and columns."""
    summary_keys = ', "conditional_tables": [], "timed_tables": [], "code_systems": {}, "queries": {}, "filters": {}'
    last_summary_key = '"unselected_sources": []'
    summary_header, *summary_rows = names["reports"]["summary.tsv"]
    warning_header, *warning_rows = names["reports"]["warnings.tsv"]
    return names | {
        "catalog_keys": [keys + FORMAT_4_KEYS.get(keys.split()[-1], "") for keys in names["catalog_keys"]],
        "metadata_keys": names["metadata_keys"].replace("rows_excluded", "rows_excluded rows_filtered"),
        # These caches have a new layout, so their names cover `INDEX_VERSION`.
        "vocabulary_files": [
            "concepts.4ed3ac14d363cfe9ec29e7891a92f216.arrow",
            "ingredients.0ba1ea2c932522f54a66f221bbd4957d.arrow",
        ],
        "cache_entries": {
            name: value.replace(last_summary_key, last_summary_key + summary_keys)
            for name, value in names["cache_entries"].items()
        },
        "reports": names["reports"]
        | {
            "summary.tsv": [
                f"{summary_header}\tvalues_without_field\trows_filtered\trows_in\trows_out",
                *(f"{row}\t0\t0\t\t" for row in summary_rows),
            ],
            # The warnings of one source row are sorted by column.
            "warnings.tsv": [warning_header, *sorted(warning_rows)],
        },
    }


@pytest.fixture(scope="module")
def feature_names(tmp_path_factory):
    return read_feature_names(tmp_path_factory.mktemp("feature_names"))


@pytest.fixture(scope="module")
def lookup_names(tmp_path_factory):
    return read_lookup_names(tmp_path_factory.mktemp("lookup_names"))


@pytest.mark.parametrize("section", FEATURE_NAMES)
def test_feature_state_section_matches_release_0_5(feature_names, section):
    assert feature_names[section] == apply_release_0_6(FEATURE_NAMES)[section]


@pytest.mark.parametrize("section", LOOKUP_NAMES)
def test_lookup_state_section_matches_release_0_6(lookup_names, section):
    assert lookup_names[section] == LOOKUP_NAMES[section]
