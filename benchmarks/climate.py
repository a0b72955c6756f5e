"""Time zonal statistics for a year of gridded weather over 33,000 areas, against exactextract.

python -m benchmarks.climate
"""

import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import click
import yaml

from benchmarks.changes import ETL_COMMAND, FILE_STABILITY_SECONDS
from benchmarks.harness import (
    WORK_DIRECTORY,
    Measurement,
    install_peer,
    measure_medians,
    print_row,
    remove_directories,
    time_command,
)

PROJECT_DIRECTORY = WORK_DIRECTORY / "climate"
# The results differ slightly, because exactextract's means are not weighted by latitude.
MAX_DIFFERENCE_KELVIN = 0.005


def generate_inputs() -> None:
    from benchmarks.gridded_year import write_areas, write_year

    (shapefile_directory := PROJECT_DIRECTORY / "parts").mkdir(parents=True, exist_ok=True)
    write_year(PROJECT_DIRECTORY / "tmmx_2019.nc")
    write_areas(shapefile_directory / "areas.shp")
    shutil.make_archive(str(PROJECT_DIRECTORY / "areas"), "zip", shapefile_directory)
    for path in sorted(shapefile_directory.iterdir()):
        path.move_into(PROJECT_DIRECTORY)
    time.sleep(FILE_STABILITY_SECONDS)


def time_zonal_statistics(output: str, is_cold: bool = False, **params: str) -> Measurement:
    if is_cold:
        remove_directories(PROJECT_DIRECTORY / ".carrot")
        for old_output in PROJECT_DIRECTORY.glob("out.*"):
            old_output.unlink()
    default_params = {"grid": "tmmx_2019.nc", "variable": "tmmx", "shapes": "areas.shp", "geography": "zcta"}
    task_params = default_params | params | {"destination_file_path": output}
    assets = [{"asset_key": "zonal", "task_type": "zonal_statistics", "params": task_params}]
    (PROJECT_DIRECTORY / "config.yml").write_text(yaml.safe_dump({"assets": assets}))
    return time_command([*ETL_COMMAND, "run", "--force"], PROJECT_DIRECTORY)


def compute_max_difference() -> float:
    import numpy as np
    import polars as pl

    peer_means = np.load(PROJECT_DIRECTORY / "peer.npy")
    carrot_means = pl.read_parquet(PROJECT_DIRECTORY / "out.parquet")["tmmx"][-len(peer_means) :].to_numpy()
    return float(np.abs(carrot_means - peer_means).max())


@click.command()
@click.option("--runs", "run_count", default=5)
@click.option("--peer/--no-peer", "with_peer", default=True, help="exactextract runs once.")
def main(run_count: int, with_peer: bool) -> None:
    if not (PROJECT_DIRECTORY / "areas.shx").exists():
        # Use a subprocess, because each timed command inherits the peak RSS of this process.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(generate_inputs).result()
    cases = {
        "From a zipped shapefile, cold": partial(time_zonal_statistics, "out.parquet", True, shapes="areas.zip"),
        "From a shapefile, cold": partial(time_zonal_statistics, "out.parquet", True),
        "One day, with cached weights": partial(time_zonal_statistics, "out.day.csv", dates="2019-01-15"),
        "With cached weights, to gzipped CSV": partial(time_zonal_statistics, "out.csv.gz"),
        "With cached weights": partial(time_zonal_statistics, "out.parquet"),
    }
    measurements = dict(zip(cases, measure_medians(run_count, *cases.values()), strict=True))
    if with_peer:
        python = install_peer("exactextract", "netCDF4", "pyogrio") / "python"
        measurements["exactextract"] = time_command(
            [python, "-P", Path(__file__).with_name("exactextract_year.py")], PROJECT_DIRECTORY
        )
        if not (max_difference := compute_max_difference()) < MAX_DIFFERENCE_KELVIN:
            raise SystemExit(f"The means differ by up to {max_difference} K.")
    print_row("Case", "Seconds", "Peak MB", "vs exactextract")
    print_row(*["---"] * 4)
    for case, measurement in measurements.items():
        is_comparable = with_peer and not case.startswith("One day")
        ratio = f"{measurements['exactextract'].seconds / measurement.seconds:.1f}x" if is_comparable else ""
        print_row(case, f"{measurement.seconds:.2f}", f"{measurement.peak_megabytes:.0f}", ratio)


if __name__ == "__main__":
    main()
