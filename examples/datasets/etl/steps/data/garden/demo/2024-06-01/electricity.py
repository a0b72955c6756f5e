"""Harmonizes the country names, and adds the generation per person in kilowatt-hours."""

from carrot.datasets import PathFinder, create_dataset, harmonize_countries

paths = PathFinder(__file__)


def run(dest_dir: str) -> None:
    table = paths.load_dependency("electricity").read("electricity")
    table = harmonize_countries(table, paths.country_mapping_path)
    table = table.merge(paths.load_dependency("population").read(), how="left", validate="m:1")
    assert table["population"].notna().all(), "a country has no population"
    table["per_person"] = table["generation__gwh"] * 1e6 / table.pop("population")
    create_dataset(dest_dir, tables=[table.set_index(["country", "year", "source"])])
