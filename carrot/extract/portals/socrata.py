"""Reads the metadata and the rows of a dataset on a Socrata portal."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import count
from typing import TYPE_CHECKING
from urllib.parse import urlencode

from carrot.errors import CarrotError, TransientError
from carrot.extract.portals.base import (
    PortalClient,
    PortalDatasetInfo,
    PortalSource,
    PortalType,
    format_json_value,
    parse_timestamp,
)
from carrot.extract.urls import redact_url

if TYPE_CHECKING:
    import pyarrow as pa

PORTAL_TYPES: dict[str, PortalType] = {
    **dict.fromkeys(("number", "double", "money", "percent"), "number"),
    **dict.fromkeys(("calendar_date", "floating_timestamp", "fixed_timestamp"), "timestamp"),
    **dict.fromkeys(("checkbox", "boolean"), "boolean"),
}
# These columns are dropped, because they change whenever a publisher replaces all rows.
SYSTEM_FIELDS = (":id", ":version", ":created_at", ":updated_at")
HINTS_BY_STATUS = {
    404: "Correct `table_id` or `domain`.",
    **dict.fromkeys((401, 403), "Check `app_token`, and that the dataset is public."),
}


@dataclass
class SocrataSource(PortalSource):
    """The source pages through one dataset as CSV: by page number with an `app_token`, and otherwise by offset."""

    table_id: str
    # If None, it is looked up at `catalog_url`.
    base_url: str | None
    catalog_url: str
    app_token: str
    page_size: int
    timeout: float

    @cached_property
    def _client(self) -> PortalClient:
        headers = {"X-App-Token": self.app_token} if self.app_token else {}
        return PortalClient(self.timeout, self.app_token, headers, HINTS_BY_STATUS)

    def fetch_info(self, location_hint: str) -> PortalDatasetInfo:
        self.base_url = base_url = self.base_url or location_hint or self._fetch_base_url()
        view = self._client.fetch_json(url := f"{base_url}/api/views/{self.table_id}")
        if not isinstance(view, dict) or not view.keys() & {"columns", "viewType", "rowsUpdatedAt"}:
            raise CarrotError(f"{redact_url(url)} does not describe a dataset. {HINTS_BY_STATUS[404]}")
        # The other fields are large, and change with each request.
        metadata = {key: view.get(key) for key in ("name", "description", "attribution", "license", "viewType")}
        metadata["columns"] = [
            {key: column.get(key) for key in ("fieldName", "name", "dataTypeName", "description")}
            for column in view.get("columns") or ()
        ]
        web_url = f"{redact_url(base_url)}/d/{self.table_id}"
        data_updated = parse_timestamp(view.get("rowsUpdatedAt"))
        metadata_updated = parse_timestamp(view.get("viewLastModified"))
        return PortalDatasetInfo(self.table_id, web_url, data_updated, metadata_updated, metadata, redact_url(base_url))

    def fetch_pages_and_set_types(self, dataset_info: PortalDatasetInfo) -> Iterator[pa.Table]:
        columns, view_type = dataset_info.metadata["columns"], dataset_info.metadata["viewType"]
        types = {column["fieldName"]: PORTAL_TYPES.get(column["dataTypeName"]) for column in columns}
        self.column_types = {name: portal_type for name, portal_type in types.items() if portal_type}
        if not columns and view_type == "geo":
            yield self._fetch_features()
            return
        offset, was_short_page, header = 0, False, list[str]()
        # Only an empty page marks the end, because a server may return fewer rows than `page_size`.
        for page_number in count(1):
            page, row_count = self._fetch_page(page_number, offset)
            header = header or page.column_names
            if page.column_names != header or (types and types.keys().isdisjoint(header)):
                raise TransientError(f"page {page_number} of {dataset_info.url} lacks its columns. Run again.")
            # With a token, pages are requested by number, so a short page that is not the last would skip rows.
            if row_count and was_short_page and self.app_token:
                raise TransientError(f"page {page_number - 1} of {dataset_info.url} was short. Lower `page_size`.")
            yield page
            if not row_count:
                break
            offset, was_short_page = offset + row_count, row_count < self.page_size
            self.empty_row_count += row_count - len(page)
        if page_number > 2 and self.fetch_info("").data_updated != dataset_info.data_updated:
            raise TransientError(
                f"{dataset_info.url} changed during the download, so pages may have shifted. "
                "Run again, or make `page_size` larger than the dataset."
            )

    def _fetch_page(self, page_number: int, offset: int) -> tuple[pa.Table, int]:
        """Return the page's non-empty rows, and the count of all its rows."""
        if self.app_token:
            url = f"{self.base_url}/api/v3/views/{self.table_id}/query.csv"
            page = {"pageNumber": page_number, "pageSize": self.page_size}
            query = {"query": "SELECT *", "page": page, "includeSynthetic": False, "includeSystem": False}
        else:
            params = {"$order": ":id", "$limit": self.page_size, "$offset": offset}
            url, query = f"{self.base_url}/resource/{self.table_id}.csv?{urlencode(params, safe='$:')}", None
        self._client.download_to_file(url, body := io.BytesIO(), query)
        # A warehouse's text column cannot store a NUL.
        content = body.getvalue().replace(b"\0", "\N{REPLACEMENT CHARACTER}".encode())
        if parsed_page := _parse_page(content):
            return parsed_page
        raise TransientError(f"page {page_number} from {redact_url(url)} is truncated, or is not CSV. Run again.")

    def _fetch_features(self) -> pa.Table:
        """Return the GeoJSON features of a map dataset, which has no paged rows, as a table."""
        import pyarrow as pa

        url = f"{self.base_url}/api/geospatial/{self.table_id}?method=export&format=GeoJSON"
        response = self._client.fetch_json(url)
        if not isinstance(response, dict) or not isinstance(features := response.get("features"), list):
            raise TransientError(f"the response from {redact_url(url)} is not GeoJSON. Run again.")
        rows = [(feature.get("properties") or {}) | {"geometry": feature.get("geometry")} for feature in features]
        names = list(dict.fromkeys(name for row in [*rows, {"geometry": None}] for name in row))
        arrays = [pa.array([format_json_value(row.get(name)) for row in rows], pa.string()) for name in names]
        return pa.table(arrays, names)

    def _fetch_base_url(self) -> str:
        """Look up the dataset's portal in Socrata's catalog."""
        response = PortalClient(self.timeout).fetch_json(f"{self.catalog_url}?ids={self.table_id}")
        try:
            domain = response["results"][0]["metadata"]["domain"]
        except LookupError, TypeError:
            raise CarrotError(
                f"Socrata's catalog does not list {self.table_id}. Correct `table_id`, or set `domain`."
            ) from None
        return f"{self.catalog_url.partition(':')[0]}://{domain}"


def _parse_page(content: bytes) -> tuple[pa.Table, int] | None:
    """Return the non-empty records and the count of all records, or None for invalid CSV.

    A page is RFC 4180. carrot's table reader is not used, because it could mistake rows for a title or a footer.
    """
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv

    is_truncated = not content.endswith(b"\n") or content.count(b'"') % 2
    if is_truncated or content.startswith((b"{", b"[")):
        return None
    # With one column, an empty line is a null.
    has_several_columns = b"," in content[: content.index(b"\n")]
    try:
        table = csv.read_csv(
            pa.BufferReader(content),
            # One block, because a geometry may have many megabytes.
            csv.ReadOptions(block_size=len(content), use_threads=False),
            csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=has_several_columns),
            csv.ConvertOptions(default_column_type=pa.string(), null_values=[""], strings_can_be_null=True),
        )
        names = [name for name in table.column_names if name not in SYSTEM_FIELDS]
        records = table.select(names)
    except pa.ArrowInvalid, UnicodeDecodeError, KeyError:
        return None
    return records.filter(reduce(pc.or_, map(pc.is_valid, table.columns))), len(table)
