"""Selects assets by selectors: `a` is one asset, `a*` adds its descendants, `*a` its ancestors, and `+` one level.

A dataset step's key is a URI, and any substring of the URI selects it.
"""

import re
from collections.abc import Iterable
from math import inf

from carrot.engine.graph import Graph, include_ancestors, include_descendants
from carrot.errors import ConfigError, collect_errors, raise_config_errors, suggest_name

SELECTOR_PATTERN = re.compile(r"(\*|\+*)(.*?)(\*|\+*)", re.DOTALL)


def select_assets(graph: Graph, selectors: Iterable[str]) -> frozenset[str]:
    """Return the keys that any of `selectors` matches. Raise `ConfigError` for those that match none."""
    keys: set[str] = set()
    errors: list[str] = []
    for selector in selectors:
        with collect_errors(errors):
            keys |= _evaluate_selector(graph, selector.strip())
    raise_config_errors(errors)
    return frozenset(keys)


def include_grapher_upserts(graph: Graph, keys: frozenset[str], skips_parents: bool) -> frozenset[str]:
    """Return `keys` and the `grapher://` upsert of each dataset step that a build of `keys` covers."""
    planned_keys = keys if skips_parents else include_ancestors(graph, keys)
    return keys | {child for key in planned_keys for child in graph.children[key] if child.startswith("grapher://")}


def _evaluate_selector(graph: Graph, selector: str) -> set[str]:
    if selector == "*":
        return set(graph.assets)
    match = SELECTOR_PATTERN.fullmatch(selector)
    assert match
    prefix, name, suffix = match.groups()
    keys = [name] if name in graph.assets else [key for key in graph.assets if "://" in key and name and name in key]
    if not keys:
        if name in graph.jobs:
            raise ConfigError(f"'{name}' is a job. Run it with `--job {name}`.")
        hint = " A `*` means all that is upstream or downstream, and is not a wildcard." if "*" in selector else ""
        if scheme := re.match(r"(?:\w+-)?(private|grapher)://", name):
            hint = f" Such steps need --{scheme[1]}."
        raise ConfigError(f"there is no asset '{name}'. {suggest_name(name, graph.assets)}{hint}")
    ancestor_depth, descendant_depth = (inf if operator == "*" else len(operator) for operator in (prefix, suffix))
    return include_ancestors(graph, keys, ancestor_depth) | include_descendants(graph, keys, descendant_depth)
