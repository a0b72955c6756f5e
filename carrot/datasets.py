"""The public API for the steps of versioned datasets. See docs/datasets.md."""

from carrot.transform.datasets.countries import harmonize_countries
from carrot.transform.datasets.path_finder import PathFinder, create_dataset
from carrot.transform.datasets.readers import Dataset, Snapshot
from carrot.transform.datasets.table import Table

__all__ = ["Dataset", "PathFinder", "Snapshot", "Table", "create_dataset", "harmonize_countries"]
