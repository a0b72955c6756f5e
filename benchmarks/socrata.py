"""Time an extraction from a Socrata portal into DuckDB, against dlt.

python -m benchmarks.socrata
"""

from concurrent.futures import ProcessPoolExecutor
from functools import partial

import click
import yaml

from benchmarks.changes import ETL_COMMAND
from benchmarks.harness import (
    WORK_DIRECTORY,
    Command,
    Measurement,
    install_peer,
    measure_medians,
    print_row,
    remove_directories,
    time_command,
)
from benchmarks.portal import PAGE_ROWS, serve_portal, write_pages

PROJECT_DIRECTORY = WORK_DIRECTORY / "socrata"
# The format `json` yields records, as dlt's REST source does. `csv` yields Arrow tables, which is dlt's fastest path.
DLT_SCRIPT = f"""
import io, itertools, sys
import dlt, pyarrow, pyarrow.csv, requests

url, page_format = sys.argv[1:]

@dlt.resource(primary_key="id", write_disposition="merge")
def permits():
    for offset in itertools.count(0, {PAGE_ROWS}):
        paging = {{"$order": ":id", "$limit": {PAGE_ROWS}, "$offset": offset}}
        response = requests.get(f"{{url}}/resource/abcd-1234.{{page_format}}", paging)
        options = pyarrow.csv.ConvertOptions(column_types={{"zip": pyarrow.string()}})
        read = lambda: pyarrow.csv.read_csv(io.BytesIO(response.content), convert_options=options)
        if not len(page := response.json() if page_format == "json" else read()):
            return
        yield page

dlt.config["runtime.dlthub_telemetry"] = False
destination = dlt.destinations.duckdb("data/peer.duckdb")
pipeline = dlt.pipeline("peer", pipelines_dir="data/dlt", destination=destination)
pipeline.run(permits(), loader_file_format="parquet")
"""


@click.command()
@click.option("--rows", "row_count", default=2_000_000, help=f"A multiple of {PAGE_ROWS:,}.")
@click.option("--runs", "run_count", default=3)
def main(row_count: int, run_count: int) -> None:
    if not (pages_directory := PROJECT_DIRECTORY / f"pages-{row_count}").exists():
        pages_directory.mkdir(parents=True)
        # Use a subprocess, because each timed command inherits the peak RSS of this process.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_pages, pages_directory, row_count).result()
    (PROJECT_DIRECTORY / "peer.py").write_text(DLT_SCRIPT)
    python = install_peer("dlt[duckdb,parquet]") / "python"
    with serve_portal(pages_directory) as portal:
        params = {"table_id": "abcd-1234", "table_name": "permits", "domain": portal.url, "key": "id"}
        config = {
            "resources": [{"resource_kind": "duckdb", "params": {"database_path": "data/carrot.duckdb"}}],
            "assets": [{"asset_key": "permits", "task_type": "socrata", "params": params}],
        }
        (PROJECT_DIRECTORY / "config.yml").write_text(yaml.safe_dump(config))

        def time_extraction(command: Command, version: int) -> Measurement:
            if not version:
                remove_directories(
                    PROJECT_DIRECTORY / "data", PROJECT_DIRECTORY / ".carrot", PROJECT_DIRECTORY / "models"
                )
                (PROJECT_DIRECTORY / "data").mkdir()
            portal.version, portal.request_count = version, 0
            return time_command(command, PROJECT_DIRECTORY)

        def make_version_timers(command: Command) -> list[partial[Measurement]]:
            return [partial(time_extraction, command, version) for version in (0, 1)]

        json_timers, arrow_timers = (
            make_version_timers([python, "peer.py", portal.url, page_format]) for page_format in ("json", "csv")
        )
        dlt_json = measure_medians(1, *json_timers)
        *dlt_arrow, initial, changed, unchanged = measure_medians(
            run_count, *arrow_timers, *make_version_timers(ETL_COMMAND), partial(time_extraction, ETL_COMMAND, 1)
        )
    print_row("Case", "Seconds", "Peak MB", "vs dlt, JSON", "vs dlt, Arrow", "dlt's peak MB, Arrow")
    print_row(*["---"] * 6)
    for index, (case, measurement) in enumerate((("The first pull", initial), ("1% changed", changed))):
        ratios = (f"{peer[index].seconds / measurement.seconds:.1f}x" for peer in (dlt_json, dlt_arrow))
        print_row(
            case,
            f"{measurement.seconds:.2f}",
            f"{measurement.peak_megabytes:.0f}",
            *ratios,
            f"{dlt_arrow[index].peak_megabytes:.0f}",
        )
    print_row(
        f"Unchanged, requests: {portal.request_count}",
        f"{unchanged.seconds:.2f}",
        f"{unchanged.peak_megabytes:.0f}",
        "",
        "",
        "",
    )


if __name__ == "__main__":
    main()
