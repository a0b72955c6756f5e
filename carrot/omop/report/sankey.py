"""Computes the layout of the report page's Sankey diagram, which links source files to CDM tables."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from carrot.omop.report.mapping_statistics import RowFlow
from carrot.omop.report.small_cell_suppression import MIN_REPORTED_COUNT, RoundedCount

# The target nodes for rows that produced no record. They are drawn below the tables, in this order.
# Each value is both a field of `RowFlow` and a CSS class.
OUTCOME_BY_LABEL = {
    "no rule fired": "unmatched",
    "rejected": "rejected",
    "excluded": "excluded",
    "filtered": "filtered",
}
# In pixels.
TOTAL_LINK_WIDTH, MAX_RECORD_WIDTH, MIN_LINK_WIDTH, LABEL_HEIGHT, NODE_GAP = 260, 2, 1.5, 16, 10


class SankeyNode(NamedTuple):
    """The bar of a source file or of a target."""

    name: str
    top: float
    height: float


class SankeyLink(NamedTuple):
    """The band from a source file to a target. `left_y` and `right_y` are the ends of its center line."""

    file: str
    target: str
    size: RoundedCount
    left_y: float
    right_y: float
    width: float


class SankeyLayout(NamedTuple):
    """The geometry of the whole diagram, in pixels."""

    source_nodes: list[SankeyNode]
    target_nodes: list[SankeyNode]
    links: list[SankeyLink]
    height: float


class _LinkKey(NamedTuple):
    file: str
    target: str


def compute_sankey_layout(flows: list[RowFlow]) -> SankeyLayout:
    """Lay out one link for each non-zero count of `flows`, with a width proportional to the count."""
    counts: dict[_LinkKey, RoundedCount] = {}
    for flow in flows:
        no_record_counts = ((label, getattr(flow, outcome)) for label, outcome in OUTCOME_BY_LABEL.items())
        for target, count in (*flow.records_by_table.items(), *no_record_counts):
            if count:
                counts[_LinkKey(flow.file, target)] = count
    sizes = {key: count.value or MIN_REPORTED_COUNT / 2 for key, count in counts.items()}
    scale = min(TOTAL_LINK_WIDTH / max(sum(sizes.values()), 1), MAX_RECORD_WIDTH)
    targets = [*dict.fromkeys(key.target for key in counts if key.target not in OUTCOME_BY_LABEL), *OUTCOME_BY_LABEL]
    # Links leave each file in the order of their targets, so that they do not cross each other.
    sorted_keys = sorted(counts, key=lambda key: targets.index(key.target))
    widths = {key: max(sizes[key] * scale, MIN_LINK_WIDTH) for key in sorted_keys}
    source_nodes, left_ys, left_height = _stack_nodes([flow.file for flow in flows], widths, lambda key: key.file)
    target_nodes, right_ys, right_height = _stack_nodes(targets, widths, lambda key: key.target)
    links = [SankeyLink(*key, count, left_ys[key], right_ys[key], widths[key]) for key, count in counts.items()]
    return SankeyLayout(source_nodes, target_nodes, links, max(left_height, right_height))


def _stack_nodes(
    names: list[str], widths: dict[_LinkKey, float], get_node_name: Callable[[_LinkKey], str]
) -> tuple[list[SankeyNode], dict[_LinkKey, float], float]:
    """Stack the nodes of one side from the top down, omitting those with no links.

    Returns:
        The nodes, the y coordinate at which each link's center line meets its node, and the total height.
    """
    keys_by_node = defaultdict(list)
    for key in widths:
        keys_by_node[get_node_name(key)].append(key)
    nodes, link_ys, total_height = [], {}, 0.0
    for name in [name for name in names if name in keys_by_node]:
        height = sum(widths[key] for key in keys_by_node[name])
        top = total_height + max(LABEL_HEIGHT - height, 0) / 2
        nodes.append(SankeyNode(name, top, height))
        for key in keys_by_node[name]:
            link_ys[key] = top + widths[key] / 2
            top += widths[key]
        total_height += max(height, LABEL_HEIGHT) + NODE_GAP
    return nodes, link_ys, total_height
