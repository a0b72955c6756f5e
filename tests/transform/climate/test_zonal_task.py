"""The `zonal_statistics` task: date selection, time axes, input files, the weight cache and output formats."""

import gzip
from datetime import date, datetime

import duckdb
import netCDF4
import numpy as np
import pytest
from pytest import approx

from carrot.engine import extras
from carrot.transform.climate import slab_reader
from carrot.transform.climate.grid import Grid


def make_daily_grid(day_count, start=0):
    """Return a 2 x 2 grid for each day, filled with `start` plus the index of the day."""
    return np.arange(start, start + day_count, dtype=float)[:, None, None] * np.ones((2, 2))


@pytest.fixture(autouse=True)
def _write_default_inputs(climate_project):
    climate_project.write_grid(make_daily_grid(365), storage={"chunksizes": (61, 1, 2), "zlib": True})
    climate_project.write_shapes({"a": (0, 0, 1, 1)})


@pytest.mark.parametrize(
    ("dates", "expected"),
    [
        (date(2019, 1, 15), [14]),
        ("2019-01-31:2019-02-02", [30, 31, 32]),
        ("month:2,12", [*range(31, 59), *range(334, 365)]),
        ("dayofmonth:31", [30, 89, 150, 211, 242, 303, 364]),
        ("date:03-14", [72]),
        ("2019-02", range(31, 59)),
        (2019, range(365)),
        ("", range(365)),
        (["date:03-14", "03-15"], [72, 73]),
        ({"month": 2}, range(31, 59)),
        (["2019-12-31", date(2019, 1, 1)], [0, 364]),
    ],
)
def test_dates_each_syntax_selects_expected_days(climate_project, dates, expected):
    result = climate_project.run_zonal(dates=dates)
    assert result["t"].to_list() == approx(list(expected))
    assert (result["date"].dt.ordinal_day() - 1).to_list() == list(expected)


def test_dates_only_selected_days_are_read(climate_project, monkeypatch):
    read_slab, time_slices = Grid.read_slab, []
    monkeypatch.setattr(Grid, "read_slab", lambda *arguments: time_slices.append(arguments[1]) or read_slab(*arguments))
    climate_project.run_zonal(dates=["2019-01-15", "2019-12-01:2019-12-03"])
    assert time_slices == [slice(14, 15), slice(334, 337)]


def test_slab_reader_small_slabs_match_single_slab(climate_project, monkeypatch):
    values = np.random.default_rng(1).uniform(0, 9, (70, 6, 5))
    values[values > 8] = np.nan
    climate_project.write_grid(values, storage={"chunksizes": (7, 2, 3)})
    climate_project.write_shapes({"tall": (0.3, 0.2, 1.4, 5.5), "top": (2, 4.5, 5, 6)})
    expected = climate_project.run_zonal(statistics="mean,min,max,sum,coverage")
    monkeypatch.setattr(slab_reader, "CELLS_PER_READ", 1)
    monkeypatch.setattr(slab_reader, "RESULTS_PER_SLAB", 9)
    actual = climate_project.run_zonal(statistics="mean,min,max,sum,coverage")
    assert actual[:, 2:].to_numpy() == approx(expected[:, 2:].to_numpy())


def test_zonal_statistics_multiple_bands_and_years_share_cached_weights(climate_project):
    for band, start in (("tmmx", 300), ("tmmn", 280)):
        for year in (2020, 2019):
            time_attributes = {"time": {"units": f"days since {year}-01-01"}}
            attributes = {"standard_name": band}
            climate_project.write_grid(
                make_daily_grid(1, start + year % 2),
                f"{band}_{year}.nc",
                name="air_temperature",
                attributes=attributes,
                other_attributes=time_attributes,
            )
    result = climate_project.run_zonal(grid="tmm*.nc", variable=["tmmx", "tmmn"])
    assert result.columns == ["date", "id", "tmmx", "tmmn"]
    assert result.rows() == [
        (date(2019, 1, 1), "a", approx(301), approx(281)),
        (date(2020, 1, 1), "a", approx(300), approx(280)),
    ]
    assert not climate_project.result["metadata"]["cached_weights"]
    climate_project.run_zonal()
    assert climate_project.result["metadata"]["cached_weights"]
    assert "has no variable 'tmmn'" in climate_project.run_for_error(grid="tmmx_2019.nc", variable="tmmn")


def test_weight_cache_is_rebuilt_on_changed_inputs_or_corruption(climate_project):
    climate_project.write_grid([[[1.0, 3.0]] * 2])
    assert climate_project.compute_means() == [1]
    assert climate_project.build_assets() == []
    climate_project.write_shapes({"a": (1, 0, 2, 1)})
    assert climate_project.build_assets() == ["zonal"]
    assert climate_project.compute_means() == [3]
    climate_project.write_grid([[[1.0, 3.0]] * 2], lon=[1.5, 2.5])
    assert climate_project.compute_means() == [1]
    for path in climate_project.directory.glob(".carrot/**/*.npz"):
        path.write_bytes(path.read_bytes()[:200])
    assert climate_project.compute_means() == [1]
    assert not climate_project.result["metadata"]["cached_weights"]


def test_zonal_statistics_csv_gzip_and_parquet_outputs_are_equal(climate_project):
    climate_project.write_shapes({"007": (0, 0, 1, 1), 'a, "b"': (9, 9, 10, 10)})
    for name in ("out.csv", "out.csv.gz", "out.parquet"):
        climate_project.define_zonal(destination_file_path=name, geography="area", id_field="id").run()
    text = climate_project.read_text("out.csv")
    assert text.startswith('date,area,t\n2019-01-01,007,0.0\n2019-01-01,"a, ""b""",\n2019-01-02')
    assert gzip.decompress((climate_project.directory / "out.csv.gz").read_bytes()).decode() == text
    csv_rows, parquet_rows = (
        duckdb.sql(f"FROM '{climate_project.directory / name}'").fetchall() for name in ("out.csv.gz", "out.parquet")
    )
    assert csv_rows == parquet_rows


@pytest.mark.parametrize(
    ("hours", "expected"),
    [
        ([0, 6], [datetime(2019, 1, 1), datetime(2019, 1, 1, 6)]),
        ([12, 36], [date(2019, 1, 1), date(2019, 1, 2)]),
    ],
    ids=["subdaily", "daily-at-noon"],
)
def test_time_axis_gives_timestamps_only_for_subdaily_steps(climate_project, hours, expected):
    climate_project.write_grid(
        make_daily_grid(2), time=hours, other_attributes={"time": {"units": "hours since 2019-01-01"}}
    )
    assert climate_project.run_zonal()["date"].to_list() == expected


def test_zonal_statistics_grid_without_time_axis_has_no_date_column(climate_project):
    climate_project.write_grid(make_daily_grid(1)[0])
    assert climate_project.run_zonal().columns == ["id", "t"]


@pytest.mark.parametrize(
    ("params", "expected_message"),
    [
        ({"variable": "temp"}, "grid.nc has no variable 'temp'"),
        ({"grid": "shapes.gpkg"}, "shapes.gpkg is not a NetCDF file, or is corrupt"),
        ({"grid": "cut.nc"}, "cut.nc is not a NetCDF file, or is corrupt or truncated"),
        ({"grid": "x*.nc"}, "no file matches x*.nc"),
        ({"grid": ["grid.nc", "again.nc"]}, "hold 2019-01-01. Give each day once"),
        ({"grid": "levels.nc"}, "also has the dimension 'level'"),
        ({"dates": "2018"}, "selects no day of grid.nc, which has 2019-01-01 to 2019-12-31"),
        ({"weights": "none.nc"}, "none.nc does not exist"),
    ],
)
def test_zonal_statistics_invalid_grid_fails_and_keeps_previous_output(climate_project, params, expected_message):
    climate_project.run_zonal()
    previous_output = (climate_project.directory / "out.parquet").read_bytes()
    climate_project.write("cut.nc", (climate_project.directory / "grid.nc").read_bytes()[:-500])
    climate_project.write_grid(make_daily_grid(1), "again.nc")
    climate_project.write_grid(make_daily_grid(2), "levels.nc", level=[850, 500], lat=[0.5, 1.5], lon=[0.5, 1.5])
    assert expected_message in climate_project.run_for_error(**params)
    assert (climate_project.directory / "out.parquet").read_bytes() == previous_output


@pytest.mark.parametrize(
    ("format_variant", "truncated_bytes"), [("CLASSIC", 1), ("64BIT_OFFSET", 40), ("64BIT_DATA", 4000)]
)
def test_zonal_statistics_truncated_netcdf3_file_fails(climate_project, format_variant, truncated_bytes):
    path = climate_project.write_grid(
        make_daily_grid(365), time=np.arange(365.0), file_format=f"NETCDF3_{format_variant}"
    )
    assert climate_project.compute_means() == approx(list(range(365)))
    path.write_bytes(path.read_bytes()[:-truncated_bytes])
    assert "truncated" in climate_project.run_for_error()


@pytest.mark.parametrize(
    ("params", "expected_message"),
    [
        ({"dates": "15/01/2019"}, "must be like 2019-01-15"),
        ({"dates": "2019-02-01:2019-01-01"}, "the earlier first"),
        ({"statistics": "median"}, "statistics"),
        ({"destination_file_path": "out.xlsx"}, "must end in one of"),
        ({"geography": "T"}, "the same name"),
    ],
)
def test_zonal_statistics_invalid_parameter_is_rejected(climate_project, params, expected_message):
    assert expected_message in " ".join(climate_project.define_zonal(**params).run_invalid().split())


def test_zonal_statistics_missing_extra_gives_install_command(climate_project, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    assert "needs the extra `climate`. Run: pip install" in " ".join(
        climate_project.define_zonal().run_invalid().split()
    )


@pytest.mark.parametrize(
    ("units", "times", "expected"),
    [
        ("days since 2019-01-01 00:00:00 +10:00", [0, 1], ["2019-01-01", "2019-01-02"]),
        ("months since 2018-12-01", [0.5, 1.5], ["2018-12-01", "2019-01-01"]),
        ("day as %Y%m%d.%f", [20190131.5, 20190201.5], ["2019-01-31", "2019-02-01"]),
    ],
)
def test_time_axis_nonstandard_units_are_decoded(climate_project, units, times, expected):
    climate_project.write_grid(make_daily_grid(2), time=times, other_attributes={"time": {"units": units}})
    assert climate_project.run_zonal()["date"].cast(str).to_list() == expected


def test_time_axis_with_bounds_uses_period_start(climate_project):
    path = climate_project.write_grid(make_daily_grid(2), time=[31, 59], other_attributes={"time": {"bounds": "spans"}})
    with netCDF4.Dataset(path, "a") as file:
        file.createDimension("ends", 2)
        file.createVariable("spans", "f8", ["time", "ends"])[:] = [[0, 31], [31, 59]]
    assert climate_project.run_zonal(dates="2019-02").rows() == [(date(2019, 2, 1), "a", 1)]


def test_time_axis_forecast_uses_valid_time(climate_project):
    path = climate_project.write_grid(
        make_daily_grid(1), other_attributes={"time": {"standard_name": "forecast_reference_time"}}
    )
    with netCDF4.Dataset(path, "a") as file:
        valid_time = file.createVariable("valid_time", "f8", ["time"])
        valid_time[:], valid_time.units = 5, "days since 2019-01-01"
    assert climate_project.run_zonal()["date"].to_list() == [date(2019, 1, 6)]


def test_zonal_statistics_hourly_files_are_sorted_and_overlap_fails(climate_project):
    for hour in (1, 0):
        climate_project.write_grid(make_daily_grid(1, hour), f"h{hour}.nc", time=[hour / 24])
    assert climate_project.run_zonal(grid="h*.nc")["date"].dt.hour().to_list() == [0, 1]
    assert "both grid.nc and h1.nc hold 2019-01-01" in climate_project.run_for_error(grid=["grid.nc", "h1.nc"])


def test_dates_outside_grid_are_listed_in_warning(climate_project):
    assert len(climate_project.run_zonal(dates=[2018, "2019-12-31:2020-01-05", "month:1"])) == 32
    assert "which does not cover 2018, 2019-12-31:2020-01-05." in climate_project.warnings
