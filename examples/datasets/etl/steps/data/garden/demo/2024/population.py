"""Parses the population snapshot into a table whose key is country and year."""

from carrot.datasets import PathFinder, create_dataset

paths = PathFinder(__file__)


def run(dest_dir: str) -> None:
    table = paths.load_dependency("population.csv").read()
    create_dataset(dest_dir, tables=[table.set_index(["country", "year"])])
