"""`carrot schema` and `carrot completion`, which set up autocompletion in an editor and in a shell."""

import json

import click


@click.command("schema")
def print_schema() -> None:
    """Print the JSON Schema of the config file, for use in an editor."""
    from carrot.cli.json_schema import build_config_schema

    click.echo(json.dumps(build_config_schema(), indent=2))


@click.command("completion")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def print_completion_script(ctx: click.Context, shell: str) -> None:
    """Print the tab completion script for a shell."""
    from click.shell_completion import shell_complete

    shell_complete(ctx.find_root().command, {}, "carrot", "_CARROT_COMPLETE", f"{shell}_source")


EDITOR_COMMANDS = (print_schema, print_completion_script)
