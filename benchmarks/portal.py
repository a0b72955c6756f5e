"""A mock Socrata API that serves a seeded dataset of building permits from pre-generated pages."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

PAGE_ROWS = 50_000
COLUMNS = {
    **dict.fromkeys(("id", "cost", "fee", "ward", "latitude", "longitude"), "number"),
    **dict.fromkeys(("zip", "street", "kind", "work"), "text"),
    "issued": "calendar_date",
    "location": "point",
}


def write_pages(directory: Path, row_count: int) -> None:
    """Write the pages of two versions of the dataset. In the second, 1% of the rows have a different cost."""
    import numpy as np
    import polars as pl

    generator = np.random.default_rng(1)
    words = [
        "replace",
        "repair",
        "roof",
        "porch",
        "rear",
        "garage",
        "wiring,",
        "per",
        "plans,",
        "two",
        "storey",
        "frame",
        "sign",
    ]

    def generate_phrases(phrase_count: int, word_count: int) -> pl.Series:
        phrases = pl.Series([" ".join(generator.choice(words, word_count)) for _ in range(phrase_count)])
        return phrases[generator.integers(0, phrase_count, row_count)]

    frame = pl.DataFrame(
        {
            "id": np.arange(row_count),
            "cost": generator.lognormal(9, 1.5, row_count).round(2),
            "fee": generator.integers(50, 5000, row_count),
            "ward": generator.integers(1, 51, row_count),
            "latitude": generator.uniform(41.6, 42, row_count).round(7),
            "longitude": generator.uniform(-87.9, -87.5, row_count).round(7),
            "zip": pl.Series(generator.integers(1000, 9999, row_count)).cast(str).str.zfill(5),
            "street": generate_phrases(3000, 2),
            "kind": generate_phrases(12, 2),
            "work": generate_phrases(100_000, 9),
            "issued": pl.Series(generator.integers(13_000, 20_000, row_count))
            .cast(pl.Date)
            .dt.strftime("%FT00:00:00.000"),
        }
    ).with_columns(location=pl.format("POINT ({} {})", "longitude", "latitude"))
    changed_frame = frame.with_columns(pl.col("cost") + (pl.col("id") % 100 == 0))
    for version, version_frame in enumerate((frame, changed_frame)):
        for start in range(0, row_count + PAGE_ROWS, PAGE_ROWS):
            page = version_frame.slice(start, PAGE_ROWS).cast(pl.String)
            page.write_csv(directory / f"{version}-{start}.csv", quote_style="always")
            page.write_json(directory / f"{version}-{start}.json")


class Portal(ThreadingHTTPServer):
    directory: Path
    url: str
    version = 0
    request_count = 0


class PortalHandler(BaseHTTPRequestHandler):
    server: Portal

    def log_message(self, *arguments: Any) -> None:
        pass

    def do_GET(self) -> None:
        portal, url = self.server, urlsplit(self.path)
        portal.request_count += 1
        self.send_response(200)
        if url.path.startswith("/api/views/"):
            self.end_headers()
            columns = [{"fieldName": name, "dataTypeName": data_type} for name, data_type in COLUMNS.items()]
            self.wfile.write(json.dumps({"rowsUpdatedAt": portal.version, "columns": columns}).encode())
            return
        offset = parse_qs(url.query)["$offset"][0]
        path = portal.directory / f"{portal.version}-{offset}{Path(url.path).suffix}"
        self.send_header("Content-Length", str(path.stat().st_size))
        self.end_headers()
        with path.open("rb") as file:
            self.connection.sendfile(file)


@contextmanager
def serve_portal(directory: Path) -> Iterator[Portal]:
    with Portal(("127.0.0.1", 0), PortalHandler) as portal:
        portal.directory, portal.url = directory, f"http://127.0.0.1:{portal.server_port}"
        threading.Thread(target=portal.serve_forever, daemon=True).start()
        try:
            yield portal
        finally:
            portal.shutdown()
