"""The `open-data` and `datasets` examples."""

import subprocess
import sys

import pytest

from tests.support.asset_project import on_warehouses
from tests.support.browser import open_chromium
from tests.support.examples import copy_example


@on_warehouses
def test_open_data_example_runs_offline(asset_project):
    copy_example("open-data", asset_project)
    command = [sys.executable, asset_project.directory / "portal.py", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as portal:
        try:
            asset_project.run("run", "--param", f"portal={portal.stdout.readline().strip()}")
        finally:
            portal.kill()
    assert asset_project.read_text("data/permits_by_zip.csv").splitlines()[2:] == ["02860,2,25400,58900", "02873,1,40,"]


@on_warehouses
@pytest.mark.filterwarnings("ignore:unclosed file .*owid", "ignore:The inplace keyword")
def test_datasets_example_runs_offline(asset_project):
    copy_example("datasets", asset_project)
    results = asset_project.run_for_results("electricity", "--grapher")
    assert len(results) == 7
    [warning] = results["data://garden/demo/2024-06-01/electricity"]["warnings"]
    assert "lists their country: 28" in warning
    assert asset_project.query(
        """SELECT v.name, unit, code, value FROM grapher.data_values
        JOIN grapher.variables v ON v.id = variable_id JOIN grapher.entities e ON e.id = entity_id
        WHERE short_name = 'generation__gwh__source_fossil'
        AND year = 2010 AND e.name = 'Namibia'"""
    ) == [("Generation - Source: Fossil", "gigawatt-hours", "NAM", 1275)]
    assert len(asset_project.read_rows("grapher.data_values")) == 4 * 4 * 14
    if not asset_project.url:
        assert_owid_catalog_reads_dataset(asset_project)
        assert_charts_render(asset_project)


def assert_owid_catalog_reads_dataset(asset_project):
    from owid.catalog import Dataset

    dataset = Dataset(asset_project.directory / "data/grapher/demo/2024-06-01/electricity")
    metadata, table = dataset.metadata, dataset["electricity"]
    assert (metadata.channel, metadata.version, metadata.title) == ("grapher", "2024-06-01", "Electricity by source")
    assert [data_license.name for data_license in metadata.licenses] == ["CC0 1.0", "CC BY 4.0"]
    assert table.loc[("Namibia", 2010, "Fossil"), "generation__gwh"] == 1275
    column_metadata = table["per_person"].metadata
    assert (column_metadata.unit, column_metadata.display) == ("kilowatt-hours", {"numDecimalPlaces": 0})
    assert [origin.producer for origin in column_metadata.origins] == ["Made-up energy figures", "Made-up census"]


def assert_charts_render(asset_project):
    asset_project.run("docs", "--output", "site", "--grapher")
    with open_chromium() as browser:
        browser.get((asset_project.directory / "site/index.html").as_uri())
        browser.find_element("link text", "grapher/demo/2024-06-01/electricity/electricity").click()
        charts = browser.find_elements("css selector", "svg.chart")
        assert [len(chart.find_elements("tag name", "polyline")) for chart in charts] == [4] * 4
        assert "Generation per person - Source: Renewable" in browser.page_source
        assert browser.get_log("browser") == []
