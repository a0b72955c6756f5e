"""The `weather` example, and the dagster-odp weather tutorial."""

import csv
import io
import re
from datetime import date

import pyarrow as pa
import pyarrow.parquet
import pytest

from tests.support.asset_project import on_warehouses
from tests.support.examples import copy_example

GUIDE_PATTERN_BY_FILE = {
    "odp_config/dagster_config.yaml": r"\ndagster_config.yaml\n(.*?)\nThis configuration",
    "odp_config/workflows/weather_pipeline.yaml": r"\nweather_pipeline.yaml\n(.*?)\nNote that",
    "odp_config/aggregate_weather.sql": r"\naggregate_weather.sql\n(.*?)\nThis query",
    "weather_analysis/tasks.py": r"\ntasks.py\n(.*?)\nThis custom task",
}


@pytest.mark.parametrize("plugins", ["[]", "[weather_analysis/tasks.py]"])
def test_dagster_odp_tutorial_runs_with_local_urls(asset_project, http_server, shared_data, plugins):
    guide = (shared_data.parent / "reference/guides/dagster-odp-weather.txt").read_text()
    guide = guide.replace("https://storage.googleapis.com/odp-tutorial-weather-data", http_server.url)
    guide = guide.replace(
        "from dagster_odp.tasks.manager import BaseTask, odp_task", "from carrot import Task as BaseTask, task"
    )
    for name, pattern in GUIDE_PATTERN_BY_FILE.items():
        asset_project.write(name, re.search(pattern, guide.replace("@odp_task", "@task"), re.DOTALL)[1])
    (asset_project.directory / "data").mkdir()
    asset_project.write("config.yml", f"include: [odp_config/**/*.yaml]\nplugins: {plugins}\n")
    numeric_columns = ("tmax_celsius", "tmin_celsius", "tavg_celsius", "precipitation_mm", "snowfall_mm")
    readings = {"station_id": ["a", "b"], "country_code": ["WA"] * 2, "obs_datetime": [date(2024, 1, 1)] * 2}
    pyarrow.parquet.write_table(pa.table(readings | dict.fromkeys(numeric_columns, (30.0, 33.0))), file := io.BytesIO())
    http_server.files["/weather_2024_01.parquet"] = file.getvalue()
    http_server.files["/country_codes.csv"] = b"fips_10_4,iso_2,country_name\nWA,NA,Namibia\n"

    assert len(asset_project.build_assets("--job", "weather_analysis")) == 6
    [_, row] = asset_project.read_text("data/aggregated_weather_data_2024_01.csv").splitlines()
    assert row == "NA,Namibia,2024-01-01,31.5,31.5,31.5,63.0,63.0,2"
    assert asset_project.build_assets() == ["raw_country_data", "raw_weather_data"]


@on_warehouses
def test_weather_example_runs_offline(asset_project):
    copy_example("weather", asset_project)
    assert len(asset_project.build_assets("--job", "nightly", "--param", "rows=310")) == 5
    rows = list(csv.DictReader(io.StringIO(asset_project.read_text("data/daily_weather.csv"))))
    assert [row["stations"] for row in rows if row["country"] == "Namibia"] == ["2"] * 31
