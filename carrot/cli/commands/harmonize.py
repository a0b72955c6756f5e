"""`carrot harmonize`, which interactively maps the country names in a file to canonical names."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from carrot.cli.options import FILE_TYPE, reader_options
from carrot.extract.readers.options import ReadOptions

if TYPE_CHECKING:
    from carrot.transform.datasets.harmonize_session import HarmonizeSession
    from carrot.transform.datasets.regions import RegionIndex

CHOICE_PROMPT = "A number or a name; x to exclude it, n or Enter to skip it, q to quit"


@click.command("harmonize")
@click.argument("file", type=FILE_TYPE)
@click.argument("column")
@click.argument("mapping_path", metavar="OUT", type=FILE_TYPE)
@click.argument("institution", required=False)
@click.option("--non-interactive", "--no-input", is_flag=True, help="Do not prompt, and list the unmapped names.")
@click.option("--regions", "regions_path", type=FILE_TYPE, help="Extra regions: a YAML list of code, name and aliases.")
@reader_options
def harmonize_countries(
    file: Path,
    column: str,
    mapping_path: Path,
    institution: str | None,
    non_interactive: bool,
    regions_path: Path | None,
    **reader_flags: Any,
) -> None:
    """Map the country names in COLUMN of FILE to canonical names, and save the mapping in the JSON file OUT.

    If OUT exists, its entries are kept. INSTITUTION adds the suggestion `Name (INSTITUTION)`. The exit status is 1 if
    any names remain unmapped.
    """
    from carrot.transform.datasets.harmonize_session import HarmonizeSession, read_country_names
    from carrot.transform.datasets.regions import RegionIndex

    regions = RegionIndex(regions_path)
    raw_names = read_country_names(file, column, ReadOptions.from_flags(reader_flags))
    session = HarmonizeSession(raw_names, mapping_path, regions)
    session.save_files()
    if not non_interactive:
        _prompt_and_save_mappings(session, regions, institution)
    unmapped_names = session.list_unmapped_names()
    for raw_name in unmapped_names:
        suggestions = " or ".join(regions.suggest_names(raw_name)[:3])
        click.echo(f"Not mapped: {raw_name} (perhaps {suggestions})" if suggestions else f"Not mapped: {raw_name}")
    click.echo(f"{mapping_path} maps {len(session.mapping):,} names. Unmapped: {len(unmapped_names):,}.")
    sys.exit(bool(unmapped_names))


def _prompt_and_save_mappings(session: HarmonizeSession, regions: RegionIndex, institution: str | None) -> None:
    """Prompt for each unmapped name until the user quits, and save after each answer."""
    for raw_name in session.list_unmapped_names():
        suggestions = [*regions.suggest_names(raw_name), *([f"{raw_name} ({institution})"] if institution else [])]
        choices = {str(number): name for number, name in enumerate(suggestions, 1)}
        click.echo("\n".join([f"\n{raw_name}", *(f"  {number}. {name}" for number, name in choices.items())]))
        try:
            # Prompt again after "s", which is not a country name, or after a number that is not listed.
            answer = "s"
            while answer == "s" or (answer.isdecimal() and answer not in choices):
                answer = click.prompt(CHOICE_PROMPT, "n", show_default=False).strip()
        except click.Abort:
            return
        if answer.lower() == "x":
            session.excluded_names.append(raw_name)
        elif answer.lower() not in ("", "n", "q"):
            session.mapping[raw_name] = choices.get(answer) or regions.find_canonical_name(answer) or answer
        session.save_files()
        if answer.lower() == "q":
            return
