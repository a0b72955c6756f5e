"""Renders the static site as HTML, Markdown, SVG and lineage.json, and writes it to a directory."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from carrot import __version__
from carrot.engine.context import Context
from carrot.engine.fingerprint import ALWAYS_RUNS_REASON
from carrot.engine.graph import Graph
from carrot.engine.status import AssetStatus, get_asset_statuses
from carrot.errors import CarrotError
from carrot.files import compute_digest
from carrot.load.directory.manifest import JournaledDirectory
from carrot.web.data_dictionary import ColumnKey, DataDictionary, TableEntry
from carrot.web.dictionary_builder import DictionaryBuilder
from carrot.web.graph_layout import GraphLayout, LayoutNode, compute_graph_layout, truncate_label

if TYPE_CHECKING:
    from carrot.web.area_map import AreaMap
    from carrot.web.charts import Chart

MAX_COLUMNS_DRAWN = 60
MAX_RUNS_DRAWN = 5
# Stored format. In a directory's manifest, this distinguishes a site from an OMOP output.
SITE_MANIFEST_MARKER = {"kind": "docs"}
# The second directory has base.css, which the site shares with the quality report.
TEMPLATE_DIRECTORIES = (Path(__file__).with_name("templates"), Path(__file__).parents[1] / "omop" / "report")


def write_site(graph: Graph, context: Context, title: str, output_directory: Path) -> Path:
    """Write the site for `graph`, replacing any earlier site in `output_directory`. Return the path of index.html."""
    statuses = {status.asset_key: status for status in get_asset_statuses(graph, context)}
    builder = DictionaryBuilder(graph, context)
    site = SiteContent(title, graph, statuses, builder.populate_dictionary(), builder.maps, builder.charts)
    output_directory.mkdir(parents=True, exist_ok=True)
    directory = JournaledDirectory(output_directory)
    with directory.lock_and_replay_journal():
        manifest = directory.read_manifest()
        if manifest.files and manifest.recovery_metadata != SITE_MANIFEST_MARKER:
            raise CarrotError(f"{output_directory} holds an output that is not a docs site. Choose another directory.")
        directory.replace_text_files(dict(_render_files(site)), SITE_MANIFEST_MARKER)
    return output_directory / "index.html"


@dataclass(frozen=True)
class SiteContent:
    """This is the data of the whole site. Every template can read it as `site`."""

    title: str
    graph: Graph
    # Keyed by asset key.
    statuses: dict[str, AssetStatus]
    dictionary: DataDictionary
    # Both are keyed by the name of a table entry.
    maps: dict[str, AreaMap]
    charts: dict[str, list[Chart]]

    @cached_property
    def tables_by_asset(self) -> dict[str, list[TableEntry]]:
        return self._group_tables(lambda table: table.asset_keys)

    @cached_property
    def dependents_by_table(self) -> dict[str, list[TableEntry]]:
        return self._group_tables(lambda table: table.dependencies)

    def _group_tables(self, get_group_keys: Callable[[TableEntry], list[str]]) -> dict[str, list[TableEntry]]:
        groups = defaultdict(list)
        for table in self.dictionary.tables.values():
            for key in get_group_keys(table):
                groups[key].append(table)
        return groups

    def compute_asset_layout(self) -> GraphLayout:
        """Lay out the asset graph. Each asset is coloured by its state, and has a dot for each recent run."""
        nodes = {}
        for asset in self.graph.sorted_assets:
            status = self.statuses[asset.key]
            dots = ["good" if run["succeeded"] else "bad" for run in reversed(status.history[:MAX_RUNS_DRAWN])]
            link, style = f"index.html#{format_slug(asset.key)}", get_state_label(status).replace(" ", "-")
            nodes[asset.key] = LayoutNode(asset.key, asset.task_type, link, style, asset.depends_on, "", dots)
        return compute_graph_layout(nodes)

    def compute_table_layout(self) -> GraphLayout:
        """Lay out the dependencies between all tables and files."""
        nodes = {
            name: LayoutNode(name, table.entry_type, get_page_name(name), _get_css_class(table), table.dependencies)
            for name, table in self.dictionary.tables.items()
        }
        return compute_graph_layout(nodes)

    def compute_column_layout(self, table: TableEntry, column_key: str) -> GraphLayout:
        """Lay out the lineage of one column, limited to the nearest `MAX_COLUMNS_DRAWN` columns."""
        nodes, start = {}, ColumnKey(table.name, column_key)
        for key in islice(self.dictionary.walk_upstream(start), MAX_COLUMNS_DRAWN):
            column, link = self.dictionary.get_column(key), f"{get_page_name(key.table)}#{format_slug(key.column)}"
            css_class = "chosen" if key == start else _get_css_class(self.dictionary.tables[key.table])
            parents = list(map(str, column.sources))
            nodes[str(key)] = LayoutNode(column.name, key.table, link, css_class, parents, column.derivation)
        return compute_graph_layout(nodes)

    def serialize_lineage(self) -> dict[str, Any]:
        """Return the content of lineage.json. Its keys are an output format, and must not change."""

        def serialize_keys(keys: list[ColumnKey]) -> list[dict[str, str]]:
            return [{"table": key.table, "column": self.dictionary.get_column(key).name} for key in keys]

        assets = [
            {
                "asset": asset.key,
                "task_type": asset.task_type,
                "group": asset.group_name or "",
                "description": asset.description or "",
                "depends_on": asset.depends_on,
                "state": get_state_label(self.statuses[asset.key]),
                "runs": self.statuses[asset.key].history,
            }
            for asset in self.graph.sorted_assets
        ]
        tables = [
            {
                "name": table.name,
                "kind": table.entry_type,
                "assets": table.asset_keys,
                "description": table.description,
                "reference": table.reference,
                "sql": table.sql_statements,
                "key": table.primary_key,
                "columns": [
                    {
                        "name": column.name,
                        "type": column.data_type,
                        "description": column.description,
                        "reference": column.reference,
                        "expression": column.expression,
                        "how": column.derivation,
                        "sources": serialize_keys(column.sources),
                        "origins": serialize_keys(self.dictionary.find_origins(table, key)),
                    }
                    for key, column in table.columns.items()
                ],
                "reads": table.dependencies,
            }
            for table in self.dictionary.tables.values()
        ]
        return {"assets": assets, "tables": tables}


def _render_files(site: SiteContent) -> Iterator[tuple[str, str]]:
    """Yield the name and the content of each file of the site."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATE_DIRECTORIES),
        autoescape=jinja2.select_autoescape(["html", "svg"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters |= {"slug": format_slug, "page_name": get_page_name, "escape_md": _escape_markdown}
    environment.filters |= {"truncate_label": truncate_label, "state_label": get_state_label}
    environment.globals |= {"site": site, "version": __version__}
    get_template = environment.get_template
    for name in ("index.html", "index.md", "graph.svg"):
        yield name, get_template(name).render()
    for extension in ("html", "md"):
        template = get_template(f"table.{extension}")
        for table in site.dictionary.tables.values():
            yield get_page_name(table.name, extension), template.render(table=table)
    for name, area_map in site.maps.items():
        yield get_page_name(name, "svg"), get_template("map.svg").render(area_map=area_map)
    for name, charts in site.charts.items():
        for chart in charts:
            yield get_page_name(f"{name}/{chart.name}", "svg"), get_template("chart.svg").render(chart=chart)
    yield "lineage.json", json.dumps(site.serialize_lineage(), indent=2)


@cache
def format_slug(name: str) -> str:
    """Return `name` in a form that is safe as a file name or an anchor.

    If that changes the name, a digest is appended. So slugs are distinct even on a case-insensitive file system.
    """
    slug = re.sub(r"[^a-z0-9_.]+", "-", name.lower()).strip("-.")[:80]
    return slug if slug == name else f"{slug}-{compute_digest(name)[:6]}"


def get_page_name(table_name: str, extension: str = "html") -> str:
    """Return the file name of a table's page or image."""
    return f"table-{format_slug(table_name)}.{extension}"


def get_state_label(status: AssetStatus) -> str:
    """Return an asset's state. The labels are also values in lineage.json, and CSS classes."""
    if status.failures:
        return "failed"
    if not status.last_run:
        return "never built"
    return "stale" if status.is_stale and status.reasons != [ALWAYS_RUNS_REASON] else "up to date"


def _get_css_class(table: TableEntry) -> str:
    return "file" if table.is_file else "table"


def _escape_markdown(text: object) -> str:
    """Return `text` as one line of literal Markdown, safe in a table. Underscores within words need no escape."""
    return re.sub(r"[\\`*\[\]<>|#&~!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(text).split()))
