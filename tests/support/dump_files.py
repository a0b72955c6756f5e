"""Source files in several formats, and assertions that all commands agree on a dump."""

import io
import zipfile

import polars as pl

HEADER = "id,date,code\n"


def make_events(*days):
    """Return a CSV with one event of p1 on each of these days of January 2020."""
    return HEADER + "".join(f"p1,2020-01-{day:02},A\n" for day in days)


def make_parquet(*days):
    """Return the rows of `make_events` as the bytes of a Parquet file."""
    buffer = io.BytesIO()
    pl.read_csv(make_events(*days).encode(), infer_schema=False).write_parquet(buffer)
    return buffer.getvalue()


def make_zip(members, compression=zipfile.ZIP_DEFLATED):
    """Return the bytes of a ZIP archive. `members` maps names to contents."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def get_days(project):
    """Return the day of the month of each published condition, in date order."""
    return [int(day[-2:]) for day in project.read_values("condition_occurrence", "condition_start_date")]


def assert_dump_fails(project, *fragments):
    """Assert that `validate`, `plan` and a run all report each of `fragments`."""
    outputs = {
        "validate": project.run("validate", status=1).output,
        "plan": project.run("plan", status=None).output,
        "run": project.run(status=1).output,
    }
    missing = [(command, fragment) for command in outputs for fragment in fragments if fragment not in outputs[command]]
    assert not missing, outputs
