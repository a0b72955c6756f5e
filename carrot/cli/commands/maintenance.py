"""The subcommands of `carrot etl` that maintain OMOP outputs: the table commands, and `forget`."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from carrot.cli.options import CliOptions, confirm_change, graph_options, json_option, yes_option

if TYPE_CHECKING:
    from carrot.omop.forget.request import ErasureIdCounts, ErasureReceipt
    from carrot.omop.maintenance import PartSummary, TableCheckResult, TableMaintenance

log = logging.getLogger("carrot")
tables_option = click.option(
    "--tables",
    "--table",
    multiple=True,
    callback=lambda ctx, option, values: tuple(name for value in values for name in value.split(",") if name),
    help="Select only these tables. Repeat the option, or separate the names with commas.",
)


@click.command("create-tables")
@tables_option
@click.pass_obj
def create_tables(options: CliOptions, tables: tuple[str, ...]) -> None:
    """Create the tables that are missing from a database or from BCLink."""
    with _open_maintenance(options) as maintenance:
        for output_name, created_tables in maintenance.create_tables(tables).items():
            click.echo(f"{output_name}: created {', '.join(created_tables) or 'no tables'}.")


@click.command("check-tables")
@tables_option
@json_option
@click.pass_obj
def check_tables(options: CliOptions, tables: tuple[str, ...], as_json: bool) -> None:
    """Compare each table's row count with the expected count. The exit status is 1 if any table differs."""
    with _open_maintenance(options) as maintenance:
        checks = maintenance.verify_published_tables(tables)
    _print_rows(list(map(_serialize_table_check, checks)), as_json)
    sys.exit(int(any(check.state != "ok" for check in checks)))


@click.command("clean-table")
@click.argument("name")
@yes_option
@click.pass_obj
def clean_table(options: CliOptions, name: str, assume_yes: bool) -> None:
    """Remove the rows that carrot published in table NAME. The next build writes them again."""
    _remove_published_rows(options, (name,), assume_yes)


@click.command("clean-tables")
@tables_option
@yes_option
@click.pass_obj
def clean_tables(options: CliOptions, tables: tuple[str, ...], assume_yes: bool) -> None:
    """Remove everything that carrot published, except the person ids. The next build writes it again."""
    _remove_published_rows(options, tables, assume_yes)


@click.command("delete-tables")
@click.argument("parts", nargs=-1)
@click.option("--dump", "dumps", multiple=True, help="Select only the parts of this dump.")
@tables_option
@click.option("--all", "select_all", is_flag=True, help="Select all parts.")
@click.option("--list", "list_only", is_flag=True, help="List the parts, and change nothing.")
@click.option("--restore", is_flag=True, help="Map deleted parts again, if their source files still exist.")
@json_option
@yes_option
@click.pass_obj
def delete_tables(
    options: CliOptions,
    parts: tuple[str, ...],
    dumps: tuple[str, ...],
    tables: tuple[str, ...],
    select_all: bool,
    list_only: bool,
    restore: bool,
    as_json: bool,
    assume_yes: bool,
) -> None:
    """Delete loaded PARTS. Each is a name, <table>.<dump>.<source>, or a pattern with * and ?.

    A part is the records that one source file contributes to one table. If none are selected, a checklist is shown.
    A part stays deleted until --restore, and a change to its source file is quarantined.

    The state of an output that was removed from the config is named state:<output>. Only that exact name discards it.
    """
    from carrot.cli.execution import build_once
    from carrot.cli.output import BuildReporter

    has_filter = bool(parts or dumps or tables)
    with _open_maintenance(options, allows_only_orphans=True) as maintenance:
        orphaned_states = maintenance.summarize_orphaned_states()
        summaries = {name: part for name, (_, part) in maintenance.get_parts_by_name().items()} | orphaned_states
        state_names = [name for name in dict.fromkeys(parts) if name in orphaned_states]
        patterns = [name for name in parts if name not in orphaned_states]
        names = maintenance.select_parts(patterns, dumps, tables) if patterns or not state_names else []
        if list_only or as_json:
            names += state_names if has_filter else orphaned_states
            _print_rows([_serialize_part(name, summaries[name]) for name in names], as_json)
            return
        if state_names and not restore:
            _discard_states(maintenance, [orphaned_states[name] for name in state_names], assume_yes)
            if not patterns:
                return
        names = [name for name in names if summaries[name].deleted == restore]
        if names and not (has_filter or select_all):
            names = _prompt_for_parts(f"Which parts do you want to {'restore' if restore else 'delete'}?", names)
        if not names:
            click.echo("Nothing was changed.")
            return
        if not restore:
            _confirm_deletion([summaries[name] for name in names], assume_yes)
        results = maintenance.delete_or_restore_parts(names, restore)
    reporter = BuildReporter()
    sys.exit(build_once(options.load_project(), reporter) if restore else reporter.report_results(results))


@click.command("forget")
@click.option("--id", "ids", multiple=True, metavar="ID", help="A source person id. Repeat the option for more ids.")
@click.option(
    "--ids-from",
    "ids_path",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A table of source person ids, with a header row.",
)
@click.option("--column", metavar="NAME", help="The id column of --ids-from, if that table has several columns.")
@yes_option
@graph_options
@click.pass_obj
def forget_people(
    options: CliOptions, ids: tuple[str, ...], ids_path: Path | None, column: str | None, assume_yes: bool
) -> None:
    """Erase people from everything that carrot wrote. This cannot be undone.

    Write each id as it appears in `person_ids`, including any `person_id_prefix`. These people are also excluded from
    all later dumps.
    """
    from carrot.cli.output import create_progress_reporter
    from carrot.omop.forget.request import ErasureRequest, parse_requested_ids, read_id_file

    if bool(ids) == bool(ids_path):
        raise click.UsageError("Pass either --id or --ids-from.")
    if column and not ids_path:
        raise click.UsageError("--column needs --ids-from.")
    if not (assume_yes or sys.stdin.isatty()):
        raise click.UsageError("`forget` is permanent, and there is no terminal to confirm it. Pass --yes.")
    id_file = read_id_file(ids_path, column) if ids_path else None
    person_ids = id_file.ids if id_file else parse_requested_ids(ids, "--id")
    with options.open_project(create_progress_reporter()) as (graph, context):
        request = ErasureRequest(graph, context, person_ids, id_file)
        confirm_change(f"{_format_id_counts(request.id_counts)}\nErase them permanently?", assume_yes)
        receipt = request.execute()
    click.echo(_format_receipt(receipt))
    for failure in receipt.failures:
        log.error("%s", failure)
    sys.exit(int(bool(receipt.failures)))


MAINTENANCE_COMMANDS = (create_tables, check_tables, clean_table, clean_tables, delete_tables, forget_people)


@contextmanager
def _open_maintenance(options: CliOptions, allows_only_orphans: bool = False) -> Iterator[TableMaintenance]:
    from carrot.omop.maintenance import TableMaintenance

    with options.open_project() as (graph, context):
        # `settings.clean` applies only to builds.
        context.clean = False
        yield TableMaintenance(graph, context, allows_only_orphans)


def _remove_published_rows(options: CliOptions, tables: tuple[str, ...], assume_yes: bool) -> None:
    with _open_maintenance(options) as maintenance:
        maintenance.validate_table_names(tables)
        output_names = ", ".join(task.target.display_name for task in maintenance.tasks.values())
        confirm_change(f"Remove {', '.join(tables) or 'all tables and reports'} from {output_names}?", assume_yes)
        click.echo(f"Removed {maintenance.delete_table_rows(tables):,} rows.")


def _discard_states(maintenance: TableMaintenance, states: list[PartSummary], assume_yes: bool) -> None:
    names = [state.name for state in states]
    description = f"{', '.join(names)}, with {sum(state.records for state in states):,} records"
    confirm_change(f"Discard {description}? That cannot be undone.", assume_yes)
    maintenance.delete_orphaned_states(names)
    click.echo(f"Discarded {description}. The former output itself is unchanged.")


def _confirm_deletion(parts: list[PartSummary], assume_yes: bool) -> None:
    question = f"Delete {len(parts)} parts, with {sum(part.records for part in parts):,} records?"
    if missing_count := sum(not part.source_present for part in parts):
        question += f" The source files of {missing_count} no longer exist, so that cannot be undone."
    confirm_change(question, assume_yes)


def _prompt_for_parts(question: str, names: list[str]) -> list[str]:
    """Show `names` as a checklist, and return those that the user selects."""
    if not sys.stdin.isatty():
        raise click.UsageError("Name the parts, or pass --dump, --tables or --all. See --list.")
    # inquirer sends four queries to the terminal, and by default waits 5 seconds for each that gets no response.
    # The variable is read at import.
    os.environ.setdefault("BLESSED_QUERY_TIMEOUT_SECONDS", "0.5")
    import inquirer

    answers = inquirer.prompt([inquirer.Checkbox("parts", question, names)])
    return list(answers["parts"]) if answers else []


def _serialize_table_check(check: TableCheckResult) -> dict[str, str | int]:
    """Return one row of `check-tables`, by `--json` key."""
    return {
        "output": check.output,
        "table": check.table,
        "rows": check.rows,
        "expected": check.expected,
        "state": check.state,
    }


def _serialize_part(name: str, part: PartSummary) -> dict[str, str | int]:
    """Return one row of `delete-tables --list`, by `--json` key."""
    return {
        "name": name,
        "table": part.table,
        "dump": part.dump,
        "records": part.records,
        "deleted": part.deleted,
        "source_present": part.source_present,
    }


def _print_rows(rows: list[dict[str, str | int]], as_json: bool) -> None:
    """Print `rows` as JSON, or as a text table whose headers are derived from the keys."""
    from carrot.cli.output import format_table

    if as_json:
        click.echo(json.dumps(rows, indent=2))
    elif rows:
        header: list[str | int] = [name.replace("_", " ").capitalize() for name in rows[0]]
        click.echo(format_table([header, *(list(row.values()) for row in rows)]))


def _format_id_counts(counts: ErasureIdCounts) -> str:
    lines = [
        f"Known ids: {counts.known:,}",
        f"Ids that were already forgotten: {counts.already_erased:,}",
        f"Unknown ids: {counts.unknown:,}",
    ]
    if counts.similar:
        lines.append(
            "Other stored ids that differ from these only by case, leading zeros or a final .0: "
            f"{counts.similar:,}. They are not erased. If they are the same people, pass them too."
        )
    return "\n".join(lines)


def _format_receipt(receipt: ErasureReceipt) -> str:
    lines = [_format_id_counts(receipt.id_counts)]
    for output_name, row_counts in receipt.removed_row_counts.items():
        lines.append(f"\nRows removed from {output_name}: {row_counts.total():,}")
        lines += (f"  {table}: {row_count:,}" for table, row_count in row_counts.items())
    if receipt.updated_assets:
        lines.append(f"\nAssets brought up to date: {', '.join(receipt.updated_assets)}")
    lines.append("\ncarrot cannot erase:")
    lines += (f"  - {description}" for description in receipt.not_erased)
    lines.append(
        "\nThe erasure is recorded, but unfinished. Fix the errors, and run `carrot etl`."
        if receipt.failures
        else "\nThe erasure is complete. Later dumps will not bring back any of these ids."
    )
    return "\n".join(lines)
