"""Copies the garden table, which already has the `country` and `year` that the grapher requires."""

from carrot.datasets import PathFinder, create_dataset

paths = PathFinder(__file__)


def run(dest_dir: str) -> None:
    create_dataset(dest_dir, tables=[paths.load_dependency("electricity")["electricity"]])
