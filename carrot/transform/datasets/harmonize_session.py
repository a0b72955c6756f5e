"""Holds the state of `carrot harmonize`, which builds the mapping file that `harmonize_countries` reads."""

import json
from pathlib import Path

import pyarrow.compute as pc

from carrot.extract.readers.options import ReadOptions
from carrot.extract.readers.table import read_table
from carrot.files import write_atomically
from carrot.transform.datasets.countries import (
    get_exclusions_path,
    normalize_country_name,
    read_country_mapping,
    read_excluded_countries,
)
from carrot.transform.datasets.regions import RegionIndex


class HarmonizeSession:
    """A session resumes from the saved mapping and exclusions, and maps each raw name that `regions` recognizes.

    The command adds each of the user's answers to `mapping` or `excluded_names`, and then saves the session.
    """

    def __init__(self, raw_names: list[str], mapping_path: Path, regions: RegionIndex) -> None:
        self._raw_names, self._mapping_path = raw_names, mapping_path
        self.mapping = read_country_mapping(mapping_path)
        self.excluded_names = read_excluded_countries(get_exclusions_path(mapping_path))
        for raw_name in self.list_unmapped_names():
            if canonical_name := regions.find_canonical_name(raw_name):
                self.mapping[raw_name] = canonical_name

    def list_unmapped_names(self) -> list[str]:
        """Return the raw names that are neither mapped nor excluded."""
        resolved_names = set(map(normalize_country_name, (*self.mapping, *self.excluded_names)))
        return [name for name in self._raw_names if name not in resolved_names]

    def save_files(self) -> None:
        """Write the mapping file, and the exclusions file if any name is excluded."""
        self._mapping_path.parent.mkdir(parents=True, exist_ok=True)
        _write_json(self._mapping_path, self.mapping)
        if self.excluded_names:
            _write_json(get_exclusions_path(self._mapping_path), self.excluded_names)


def read_country_names(path: Path, column: str, options: ReadOptions) -> list[str]:
    """Return the distinct, non-empty values of `column` in the file `path`, normalized and sorted."""
    names: set[str] = set()
    for batch in read_table(path, [column], options):
        batch.raise_if_ragged(path)
        names.update(map(normalize_country_name, pc.unique(batch.columns[column]).to_pylist()))
    return sorted(names - {""})


def _write_json(path: Path, content: object) -> None:
    write_atomically(path, f"{json.dumps(content, indent=2, ensure_ascii=False, sort_keys=True)}\n".encode())
