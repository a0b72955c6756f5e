"""Fake Socrata and Census API servers on loopback, with their documented behaviour and fault injection."""

import csv
import io
import json
import random
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from tests.support.http_server import serve_in_thread

DATASET_ID, APP_TOKEN, API_KEY = "ydr8-5enu", "t0ken-of-app", "c3nsus-k3y"
ACS_PATH = "/data/2021/acs/acs5"


class PortalHandler(BaseHTTPRequestHandler):
    """Sends the response of the portal's `respond` method, after applying the next fault."""

    def log_message(self, *arguments):
        pass

    def do_POST(self):
        self.do_GET(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))

    def do_GET(self, body=None):
        portal, url = self.server, urlsplit(self.path)
        portal.requests.append((self.command, url.path))
        fault = portal.faults.pop(0) if portal.faults else None
        if callable(fault):
            fault()
        status, content, headers = portal.respond(url.path, parse_qs(url.query), body, self.headers)
        if isinstance(fault, int):
            status, content = fault, {"message": "Not now"}
        if fault == "error":
            content = '{"error":true,"message":"timeout"}\n'
        data = (content if isinstance(content, str) else json.dumps(content)).encode()
        self.send_response(status)
        # Without Content-Length, the client can detect truncation only from the content.
        headers |= {} if fault == "truncated_without_length" else {"Content-Length": len(data)}
        headers |= {"X-SODA2-Data-Out-Of-Date": "true"} if fault == "stale" else {}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data[:-3] if fault in ("truncated", "truncated_without_length") else data)


class FakePortal(ThreadingHTTPServer):
    """A server at `url` that records its `requests`. Subclasses define `respond`.

    Each request pops one item of `faults`: None, an HTTP status, a function to call first, "error" (an error body
    with status 200), "stale" (Socrata's out-of-date header), "truncated" or "truncated_without_length".
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), PortalHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.faults = [], []

    def handle_error(self, request, address):
        pass


class FakeSocrata(FakePortal):
    """Serves one dataset, `DATASET_ID`, through the SODA 2 and SODA 3 APIs."""

    def __init__(self):
        super().__init__()
        self.rows, self.columns, self.updated_at, self.max_page_rows = [], {}, 1_700_000_000, 50_000
        self.features = None

    def publish_rows(self, *rows, step=60, **columns):
        """Replace the rows, and add `step` seconds to the update time. `columns`, if given, maps names to types."""
        self.rows, self.columns = list(rows), columns or self.columns
        self.updated_at = self.updated_at and self.updated_at + step

    def respond(self, path, query, body, headers):
        """Return `(status, content, headers)` for a request."""
        if (token := headers.get("X-App-Token")) not in (None, APP_TOKEN):
            return 403, {"error": True, "message": f"Invalid app_token {token} specified"}, {}
        if path == "/api/catalog/v1":
            results = [{"metadata": {"domain": self.url.removeprefix("http://")}}]
            return 200, {"results": results if query["ids"] == [DATASET_ID] else []}, {}
        if path == f"/api/views/{DATASET_ID}":
            columns = [{"fieldName": name, "dataTypeName": data_type} for name, data_type in self.columns.items()]
            view = {"viewType": "geo" if self.features else "tabular", "columns": columns}
            return 200, view | {"rowsUpdatedAt": self.updated_at, "viewLastModified": 1}, {}
        if path == f"/api/geospatial/{DATASET_ID}":
            return 200, {"type": "FeatureCollection", "features": self.features}, {}
        if path == f"/resource/{DATASET_ID}.csv":
            is_ordered = query.get("$order") == [":id"]
            rows = self.rows if is_ordered else random.sample(self.rows, len(self.rows))
            start, page_size = int(query.get("$offset", [0])[0]), int(query.get("$limit", [1000])[0])
            return self.respond_with_csv(list(self.columns), rows[start : start + min(page_size, self.max_page_rows)])
        if path == f"/api/v3/views/{DATASET_ID}/query.csv" and token:
            page_size = body["page"]["pageSize"]
            rows = self.rows[(body["page"]["pageNumber"] - 1) * page_size :][: min(page_size, self.max_page_rows)]
            return self.respond_with_csv([":version", *self.columns], [(self.updated_at, *row) for row in rows])
        return 404, {"error": True, "message": "Not found"}, {}

    def respond_with_csv(self, header, rows):
        """Return the response for one page of rows."""
        csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NOTNULL, lineterminator="\n").writerows([header, *rows])
        return 200, text.getvalue(), {"Content-Type": "text/csv"}


class FakeCensus(FakePortal):
    """Serves one ACS dataset. Variable n of county c is 1000 * c + n, unless `value_overrides` has another value."""

    def __init__(self):
        super().__init__()
        self.modified = "2022-12-08 00:00:00.0"
        self.value_overrides = {}
        self.counties = ["001", "003", "005"]
        self.is_time_series = False
        self.variables = {"NAME": {"predicateType": "string"}, "for": {"predicateType": "fips-for"}}
        for number in range(1, 121):
            self.variables[f"B01_{number:03}E"] = {"label": f"It's {number}", "predicateType": "int", "group": "B01"}

    @property
    def catalog_entry(self):
        """The dataset's entry in data.json."""
        return {
            "identifier": "https://api.census.gov/data/id/ACSDT5Y2021",
            "modified": self.modified,
            "c_vintage": 2021,
            "c_dataset": ["acs", "acs5"],
            "c_isAggregate": True,
            "c_isTimeseries": self.is_time_series,
            "distribution": [{"accessURL": f"http://api.census.invalid{ACS_PATH}"}],
        }

    def respond(self, path, query, body, headers):
        """Return `(status, content, headers)` for a request."""
        if path == "/missing_key.html" or query.get("key", [API_KEY]) != [API_KEY]:
            return 200, "<html><title>Invalid Key</title></html>", {"Content-Type": "text/html"}
        if "key" not in query:
            return 302, "", {"Location": "/missing_key.html"}
        if path == ACS_PATH and "get" in query:
            return self.respond_with_table(query)
        other_datasets = [
            {"identifier": f"https://api.census.gov/data/id/X{number}", "c_dataset": ["x"]} for number in range(300)
        ]
        content = {
            "/data.json": {"dataset": [*other_datasets, self.catalog_entry]},
            ACS_PATH: {"dataset": [self.catalog_entry]},
            f"{ACS_PATH}/variables.json": {"variables": self.variables},
            f"{ACS_PATH}/geography.json": {"fips": [{"name": "county", "requires": ["state"]}]},
            f"{ACS_PATH}/groups.json": {"groups": [{"name": "B01"}]},
        }.get(path)
        return (200, content, {}) if content else (404, "<html>Not found</html>", {})

    def respond_with_table(self, query):
        """Return the response to a data query, with the counties in a different order for each request."""
        names = query["get"][0].split(",")
        if len(names) > 50:
            return 400, "error: 'get' is limited to 50 variables", {}
        if names == ["group(B01)"]:
            names = ["NAME", "B01_001E", "B01_001EA", "B01_001M", "NAME"]
        elif unknown_names := [name for name in names if name not in self.variables]:
            return 400, f"error: unknown variable '{unknown_names[0]}' with key {API_KEY}", {}
        if "for" not in query:
            return 200, [names, [str(int(name[-4:-1])) for name in names]], {}
        if query["in"] != ["state:06"] or not self.counties:
            return 204, "", {}

        def get_value(county, name):
            default = str(1000 * int(county) + int(name[-4:-1])) if name[-1] in "EM" and name != "NAME" else None
            return self.value_overrides.get((county, name), f"County {county}" if name == "NAME" else default)

        counties = random.Random(len(self.requests)).sample(self.counties, len(self.counties))
        rows = [[*(get_value(county, name) for name in names), "06", county] for county in counties]
        return 200, [[*names, "state", "county"], *rows], {}


def serve_portal(portal_class):
    """Return a context manager that runs a new instance of `portal_class`."""
    return serve_in_thread(portal_class())
