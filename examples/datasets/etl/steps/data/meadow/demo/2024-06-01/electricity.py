"""Parses the electricity snapshot into a table."""

from carrot.datasets import PathFinder, create_dataset

paths = PathFinder(__file__)


def run(dest_dir: str) -> None:
    create_dataset(dest_dir, tables=[paths.load_dependency("electricity.csv").read()])
