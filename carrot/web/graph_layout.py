"""Computes a layered layout of a directed graph, with edges that run from left to right.

1. Each node is assigned to a column.
2. An edge that skips columns gets a thin invisible node, a lane, in each of them, so that it crosses no real node.
3. Each column is ordered and spaced by the mean position of the adjacent nodes (the barycentre heuristic).
4. Each edge becomes an SVG path through its lanes.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from statistics import fmean
from typing import NamedTuple

# Sizes are in SVG units.
NODE_HEIGHT, ROW_GAP, COLUMN_GAP, MARGIN = 44, 14, 56, 8
CHARACTER_WIDTH, PADDING, MAX_LABEL_LENGTH = 7.9, 24, 44
EDGE_LANE_HEIGHT = 4
# A graph that would need more lanes than this gets none.
MAX_EDGE_LANES = 5000
ORDERING_PASS_COUNT = 4


@dataclass
class LayoutNode:
    """A node is drawn as a labelled box. Its `x`, `y` and `width` are set only in a `GraphLayout`."""

    title: str
    subtitle: str
    link: str
    css_class: str
    # The keys of the nodes that have an edge to this node.
    parents: Sequence[str]
    # The CSS class of those edges.
    edge_css_class: str = ""
    # The CSS class of each dot in the corner of the box.
    marker_classes: Sequence[str] = ()
    x: float = 0
    y: float = 0
    width: float = 0
    height: float = NODE_HEIGHT

    @property
    def centre_y(self) -> float:
        return self.y + self.height / 2

    @property
    def label_length(self) -> float:
        """The width of the longer line of text, in characters of the title's font."""
        subtitle_length = 0.8 * len(truncate_label(self.subtitle)) + 1.2 * len(self.marker_classes)
        return max(len(truncate_label(self.title)), subtitle_length)


@dataclass(frozen=True)
class GraphLayout:
    """A layout has everything that the macro `draw_graph` needs."""

    nodes: list[LayoutNode]
    # The SVG path data and the CSS class of each edge.
    edges: list[tuple[str, str]]
    width: int
    height: int


class NodeStack(NamedTuple):
    """A stack is a run of adjacent nodes in a column that are moved together."""

    top: float
    node_count: int
    height: float


def compute_graph_layout(nodes: Mapping[str, LayoutNode]) -> GraphLayout:
    """Return positioned copies of `nodes`, with edges. Unknown parents, and edges that close a cycle, are ignored."""
    nodes = {key: replace(node) for key, node in nodes.items()}
    levels = _compute_levels(nodes)
    routes = _route_edges_adding_lanes(nodes, levels)
    lanes = {key: LayoutNode("", "", "", "", (), height=EDGE_LANE_HEIGHT) for key in levels if key not in nodes}
    all_nodes = {**nodes, **lanes}
    columns: list[list[str]] = [[] for _ in range(max(levels.values(), default=-1) + 1)]
    for key in all_nodes:
        columns[levels[key]].append(key)
    _position_nodes_vertically(columns, all_nodes, {segment for route in routes for segment in pairwise(route)})

    x, top = float(MARGIN), min((node.y for node in all_nodes.values()), default=0)
    for column in columns:
        column_nodes = [all_nodes[key] for key in column]
        width = round(max((node.label_length for node in column_nodes), default=0) * CHARACTER_WIDTH + PADDING)
        for node in column_nodes:
            node.x, node.y, node.width = x, round(node.y - top + MARGIN), width
        x += width + COLUMN_GAP
    edges = [(_format_path([all_nodes[key] for key in route]), nodes[route[-1]].edge_css_class) for route in routes]
    bottom = max((node.y + node.height for node in all_nodes.values()), default=0)
    return GraphLayout(list(nodes.values()), edges, round(x - COLUMN_GAP + MARGIN), round(bottom + MARGIN))


def truncate_label(text: str) -> str:
    """Shorten `text` to `MAX_LABEL_LENGTH` characters by replacing its start with an ellipsis."""
    return text if len(text) <= MAX_LABEL_LENGTH else f"…{text[1 - MAX_LABEL_LENGTH :]}"


def _compute_levels(nodes: Mapping[str, LayoutNode]) -> dict[str, int]:
    """Return the column index of each node. A node with children is in the column just before its leftmost child."""
    # An iterative depth-first search assigns each node's level after those of its parents.
    levels: dict[str, int] = {}
    children, visited = defaultdict(list), set()
    stack = [(key, False) for key in reversed(list(nodes))]
    while stack:
        key, is_expanded = stack.pop()
        if is_expanded:
            parents = [parent for parent in nodes[key].parents if parent in levels]
            levels[key] = max((levels[parent] + 1 for parent in parents), default=0)
            for parent in parents:
                children[parent].append(key)
        elif key in nodes and key not in visited:
            visited.add(key)
            stack += [(key, True), *((parent, False) for parent in nodes[key].parents)]
    for key in reversed(levels):
        levels[key] = min((levels[child] - 1 for child in children[key]), default=levels[key])
    return levels


def _route_edges_adding_lanes(nodes: Mapping[str, LayoutNode], levels: dict[str, int]) -> list[list[str]]:
    """Return the keys along each edge, and add its lanes to `levels`. Edges from the same node share their lanes."""
    edges = [(parent, key) for key, node in nodes.items() for parent in node.parents if parent in nodes]
    edges = [(start, end) for start, end in edges if levels[start] < levels[end]]
    has_lanes = sum(levels[end] - levels[start] - 1 for start, end in edges) <= MAX_EDGE_LANES
    routes = []
    for start, end in edges:
        lane_levels = {f"{start}\0{level}": level for level in range(levels[start] + 1, levels[end]) if has_lanes}
        levels |= lane_levels
        routes.append([start, *lane_levels, end])
    return routes


def _position_nodes_vertically(
    columns: list[list[str]], nodes: dict[str, LayoutNode], segments: set[tuple[str, str]]
) -> None:
    """Move each node toward the mean y of its parents, and in alternate passes toward that of its children."""
    parents, children = defaultdict(list), defaultdict(list)
    for start, end in sorted(segments):
        parents[end].append(nodes[start])
        children[start].append(nodes[end])
    for pass_index in range(2 * ORDERING_PASS_COUNT + 1):
        adjacent_nodes, ordered_columns = (children, columns[::-1]) if pass_index % 2 else (parents, columns)
        for column in ordered_columns:
            targets = {key: fmean(node.centre_y for node in adjacent_nodes[key] or [nodes[key]]) for key in column}
            column.sort(key=targets.__getitem__)
            _set_y_positions([nodes[key] for key in column], [targets[key] for key in column])


def _set_y_positions(nodes: list[LayoutNode], target_centres: list[float]) -> None:
    """Centre each node on its target. Nodes that would overlap form a stack, whose mean offset from target is zero."""
    stacks: list[NodeStack] = []
    for node, target_centre in zip(nodes, target_centres, strict=True):
        stack = NodeStack(target_centre - node.height / 2, 1, node.height + ROW_GAP)
        while stacks and stacks[-1].top + stacks[-1].height > stack.top:
            above = stacks.pop()
            node_count = above.node_count + stack.node_count
            top = (above.top * above.node_count + (stack.top - above.height) * stack.node_count) / node_count
            stack = NodeStack(top, node_count, above.height + stack.height)
        stacks.append(stack)
    remaining_nodes = iter(nodes)
    for y, node_count, _ in stacks:
        for node in islice(remaining_nodes, node_count):
            node.y, y = y, y + node.height + ROW_GAP


def _format_path(route: list[LayoutNode]) -> str:
    """Return SVG path data that curves between columns, and runs straight through each lane."""
    path = f"M{route[0].x + route[0].width:g} {route[0].centre_y:g}"
    for start, end in pairwise(route):
        middle_x = (start.x + start.width + end.x) / 2
        # The curve stops 6 units short, to leave room for the arrowhead.
        path += f"C{middle_x:g} {start.centre_y:g} {middle_x:g} {end.centre_y:g} {end.x - 6:g} {end.centre_y:g}"
        if end is not route[-1]:
            path += f"H{end.x + end.width:g}"
    return path
