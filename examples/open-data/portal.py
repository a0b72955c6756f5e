"""A mock server for a Socrata portal and the Census API, with synthetic data.

Usage: python portal.py [PORT]

The Socrata dataset is permits.csv, so editing that file simulates an update at the source.
"""

import csv
import io
import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

PERMITS_PATH = Path(__file__).with_name("permits.csv")
SOCRATA_TYPES_BY_COLUMN = {"permit_id": "number", "cost": "number", "issued": "calendar_date", "location": "point"}
DEFAULT_PORT = 8765
ACS_URL_PATH = "/data/2021/acs/acs5"
CATALOG_ENTRY = {
    "identifier": "https://api.census.gov/data/id/ACSDT5Y2021",
    "title": "A made-up survey",
    "modified": "2022-12-08 00:00:00.0",
    "c_vintage": 2021,
    "c_dataset": ["acs", "acs5"],
}
LABELS_BY_VARIABLE = {"B01003_001E": "Population", "B19013_001E": "Median household income"}
ACS_ROWS = [
    [*LABELS_BY_VARIABLE, "zip code tabulation area"],
    ["8100", "71200", "02818"],
    ["25400", "58900", "02860"],
    ["40", "-666666666", "02873"],
]


def build_response_body(path: str, query: dict[str, list[str]]) -> Any:
    """Return the body for `path`: CSV text, a value to serialize as JSON, or None if `path` is unknown."""
    header, *rows = csv.reader(PERMITS_PATH.read_text().splitlines())
    if path == "/resource/demo-2024.csv":
        offset, limit = int(query["$offset"][0]), int(query["$limit"][0])
        buffer = io.StringIO()
        csv.writer(buffer).writerows([header, *rows[offset : offset + limit]])
        return buffer.getvalue()
    variables = {name: {"label": label, "predicateType": "int"} for name, label in LABELS_BY_VARIABLE.items()}
    return {
        "/api/views/demo-2024": {
            "rowsUpdatedAt": PERMITS_PATH.stat().st_mtime,
            "columns": [
                {"fieldName": name, "dataTypeName": SOCRATA_TYPES_BY_COLUMN.get(name, "text")} for name in header
            ],
        },
        "/data.json": {"dataset": [CATALOG_ENTRY]},
        ACS_URL_PATH: ACS_ROWS if "get" in query else {"dataset": [CATALOG_ENTRY]},
        f"{ACS_URL_PATH}/variables.json": {"variables": variables},
        f"{ACS_URL_PATH}/geography.json": {"fips": [{"name": "zip code tabulation area"}]},
        f"{ACS_URL_PATH}/groups.json": {"groups": []},
    }.get(path)


class PortalRequestHandler(BaseHTTPRequestHandler):
    """Serves the endpoints of `build_response_body`, and returns status 404 for any other path."""

    def do_GET(self) -> None:
        url = urlsplit(self.path)
        body = build_response_body(url.path, parse_qs(url.query))
        self.send_response(200 if body else 404)
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def log_message(self, *arguments: Any) -> None:
        """Log nothing, because a request line may contain an API key."""


if __name__ == "__main__":
    server = ThreadingHTTPServer(
        ("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else DEFAULT_PORT), PortalRequestHandler
    )
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
