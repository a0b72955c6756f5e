"""Finds a dump's quarantines in all assets of a graph, and records the user's decision."""

from pathlib import Path

from carrot.engine.context import Context
from carrot.engine.graph import Graph
from carrot.engine.quarantine import Decision, Quarantine, load_quarantines, save_quarantines
from carrot.errors import ConfigError


def find_quarantines(graph: Graph, context: Context, dump_name: str) -> list[Quarantine]:
    """Return the quarantines of the dump whose path or directory name is `dump_name`.

    Raises:
        ConfigError: No quarantined dump has that name, or several have.
    """
    quarantines = [
        quarantine for asset in graph.sorted_assets for quarantine in load_quarantines(context, asset.identity)
    ]
    path = Path(dump_name)
    matches = [quarantine for quarantine in quarantines if Path(quarantine.dump_path).resolve() == path.resolve()]
    matches = matches or [quarantine for quarantine in quarantines if Path(quarantine.dump_path).name == dump_name]
    paths = list(dict.fromkeys(quarantine.dump_path for quarantine in matches or quarantines))
    if not quarantines:
        raise ConfigError(f"'{dump_name}' is not quarantined, and neither is any other dump.")
    if not matches or len(paths) > 1:
        raise ConfigError(f"'{dump_name}' does not name one quarantined dump. Use one of: {', '.join(paths)}.")
    return matches


def validate_decision(quarantines: list[Quarantine], decision: Decision) -> None:
    """Raise `ConfigError` unless `decision` is one that `quarantines` ask for."""
    requires_choice = any(quarantine.requires_choice for quarantine in quarantines)
    dump_path = quarantines[0].dump_path
    if requires_choice and decision == "accept":
        raise ConfigError(
            f"{dump_path} may be a new dump or a new version of an earlier one. Pass --add to keep "
            "the earlier records too, or --replace to drop them."
        )
    if not requires_choice and decision != "accept":
        raise ConfigError(f"The quarantine of {dump_path} offers no choice. Remove --{decision}.")


def record_decision(graph: Graph, context: Context, quarantines: list[Quarantine], decision: Decision) -> None:
    """Store `decision` on each of `quarantines` that is still as the user saw it."""
    for asset in graph.sorted_assets:
        if not any(quarantine in quarantines for quarantine in load_quarantines(context, asset.identity)):
            continue
        with asset.task.lock_output(context):
            stored_quarantines = load_quarantines(context, asset.identity)
            for quarantine in stored_quarantines:
                if quarantine in quarantines:
                    quarantine.decision = decision
                    asset.task.apply_acceptance(context, quarantine)
            save_quarantines(context, asset.identity, stored_quarantines)
