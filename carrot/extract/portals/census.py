"""Reads the dataset catalog, metadata and data of the U.S. Census Bureau's API."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode, urlsplit

from carrot.errors import CarrotError, find_closest_name
from carrot.extract.portals.base import (
    HtmlResponseError,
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

type ValuesByColumn = dict[str, Sequence[object]]

MAX_VARIABLES_PER_REQUEST = 50
# An estimate or a margin of error of the American Community Survey. variables.json lists only the estimates.
ESTIMATE_OR_MARGIN = re.compile(r"\w+_\d+P?[EM]")
# The suffix of the column that explains a variable's sentinel values. It is added only if there are any.
REASON_SUFFIX = "_reason"
# Output format: these reasons are written to the table.
REASONS_BY_SENTINEL = {
    "-666666666": "the sample is too small",
    "-999999999": "withheld, as there are too few cases",
    "-888888888": "not applicable or not available",
    "-222222222": "the margin cannot be computed",
    "-333333333": "no margin, as the median is in an open-ended band",
    "-555555555": "no margin, as the estimate is controlled",
}
HINTS_BY_STATUS = {400: "Check the variables and `geography`.", 404: "Correct `identifier`."}


@dataclass(frozen=True)
class CensusClient:
    """The client sends all requests, and so the API key, to `base_url`, whatever hosts the catalog names."""

    base_url: str
    api_key: str
    timeout: float

    def fetch_json(self, path: str, *params: tuple[str, str]) -> Any:
        """Return the parsed response for `path` with the query `params`, or None if its body is empty."""
        query = urlencode([*params, ("key", self.api_key)] if self.api_key else params, safe=":*,()", quote_via=quote)
        url = f"{self.base_url}/{path}?{query}" if query else f"{self.base_url}/{path}"
        try:
            return PortalClient(self.timeout, self.api_key, hints_by_status=HINTS_BY_STATUS).fetch_json(url)
        except HtmlResponseError:
            cause = "the key is wrong or not yet activated" if self.api_key else "there is no key"
            raise CarrotError(
                f"{redact_url(url)} answered with a web page, as it does when {cause}. Set CENSUS_API_KEY or `api_key`."
            ) from None

    def fetch_metadata_field(self, path: str, name: str) -> Any:
        """Return the field `name` of the JSON object at `path`, or {} if it is absent, as `groups` may be."""
        if not isinstance(response := self.fetch_json(path) or {}, dict):
            raise CarrotError(f"{redact_url(self.base_url)}/{path} did not return a JSON object. Correct `base_url`.")
        return response.get(name) or {}

    def fetch_catalog(self) -> list[dict[str, Any]]:
        """Return the catalog entries of all datasets."""
        if not (entries := self.fetch_metadata_field("data.json", "dataset")):
            raise CarrotError(f"{redact_url(self.base_url)}/data.json lists no dataset. Correct `base_url`.")
        return list(entries)

    def fetch_catalog_entry(self, identifier: str) -> dict[str, Any]:
        """Return one dataset's entry. `identifier` is the catalog's identifier, or a path such as 2021/acs/acs5."""
        path = _strip_data_prefix(identifier)
        # A dataset's path gives its entry without a download of the whole catalog.
        if "/" in path and not path.startswith("id/"):
            for entry in self.fetch_metadata_field(f"data/{path}", "dataset"):
                return dict(entry)
        entries = {_get_short_id(entry.get("identifier", "")): entry for entry in self.fetch_catalog()}
        if (short_id := _get_short_id(path)) in entries:
            return entries[short_id]
        hint = f" Did you mean '{match}'?" if (match := find_closest_name(short_id, entries)) else ""
        raise CarrotError(f"the Census catalog has no dataset '{short_id}'. Correct `identifier`.{hint}")


@dataclass
class CensusSource(PortalSource):
    """The source queries one Census dataset for `variables`, and for all variables in `groups`."""

    client: CensusClient
    identifier: str
    variables: Sequence[str]
    groups: Sequence[str]
    # The query parameters `for`, `in` and any other filters.
    predicates: Sequence[tuple[str, str]]

    def fetch_info(self, location_hint: str) -> PortalDatasetInfo:
        entry = self.client.fetch_catalog_entry(location_hint or self.identifier)
        path = get_dataset_path(entry)
        url = f"{redact_url(self.client.base_url)}/{path}"
        metadata = {key: entry.get(key) for key in ("title", "description", "license", "modified")}
        modified = parse_timestamp(entry.get("modified"))
        # A time series gains periods without a change of `modified`.
        is_time_series = entry.get("c_isTimeseries") or path.startswith("data/timeseries/")
        data_updated = None if is_time_series else modified
        return PortalDatasetInfo(entry.get("identifier", path), url, data_updated, modified, metadata, path)

    def fetch_pages_and_set_types(self, dataset_info: PortalDatasetInfo) -> Iterator[pa.Table]:
        """Yield one table, which joins one response for each batch of variables and one for each group."""
        import pyarrow as pa

        path = dataset_info.location_hint
        definitions = self.client.fetch_metadata_field(f"{path}/variables.json", "variables")
        spellings = {name.upper(): name for name in definitions}
        names = list(dict.fromkeys(spellings.get(name.upper(), name.upper()) for name in self.variables))
        selections = [",".join(batch) for batch in batched(names, MAX_VARIABLES_PER_REQUEST, strict=False)]
        selections += [f"group({group.upper()})" for group in self.groups]
        responses = [self._fetch_columns(path, selection) for selection in selections]
        columns = _join_responses(responses, names, dataset_info.url) if any(responses) else dict.fromkeys(names, ())
        arrays = {}
        for name, values in columns.items():
            arrays[name] = pa.array(map(format_json_value, values), pa.string())
            if numeric_type := _get_numeric_type(name, definitions):
                self.column_types[name] = numeric_type
                arrays |= _replace_sentinels(name, arrays[name])
        yield pa.table(arrays)

    def _fetch_columns(self, path: str, selection: str) -> ValuesByColumn:
        """Return the columns for the `get` parameter `selection`, or {} if no rows match."""
        rows = self.client.fetch_json(path, ("get", selection), *self.predicates) or [[]]
        if not isinstance(rows, list) or any(len(row) != len(rows[0]) for row in rows):
            raise CarrotError(f"{redact_url(self.client.base_url)}/{path} did not return a table. Check `base_url`.")
        # The first row is the header.
        return {column[0]: column[1:] for column in zip(*rows, strict=True)}


def get_dataset_path(entry: dict[str, Any]) -> str:
    """Return the API path of a catalog entry, such as data/2021/acs/acs5."""
    url = (entry.get("distribution") or [{}])[0].get("accessURL")
    components = filter(None, [entry.get("c_vintage"), *entry.get("c_dataset", ())])
    return f"data/{_strip_data_prefix(url) if url else '/'.join(map(str, components))}"


def _strip_data_prefix(url: str) -> str:
    """Return the path of `url` after `/data/`, or the whole path if it has no such component."""
    return f"/{urlsplit(url.strip()).path}".split("/data/", 1)[-1].strip("/")


def _get_short_id(identifier: str) -> str:
    return _strip_data_prefix(identifier).removeprefix("id/")


def _get_numeric_type(name: str, definitions: Mapping[str, Mapping[str, str]]) -> PortalType | None:
    """Return the variable's type if it is numeric. A margin has the type of its estimate."""
    is_estimate_or_margin = ESTIMATE_OR_MARGIN.fullmatch(name)
    defined_name = f"{name[:-1]}E" if is_estimate_or_margin and name not in definitions else name
    predicate_type = definitions.get(defined_name, {}).get("predicateType")
    if predicate_type in ("int", "long"):
        return "integer"
    return "number" if predicate_type == "float" or is_estimate_or_margin else None


def _join_responses(responses: list[ValuesByColumn], variables: list[str], url: str) -> ValuesByColumn:
    """Join `responses` on their common columns, which are the geography. Their rows may be in different orders."""
    if len(responses) == 1:
        return responses[0]
    key_columns = [
        name for name in responses[0] if name not in variables and all(name in response for response in responses)
    ]
    first_keys = _get_row_keys(responses[0], key_columns)
    columns: ValuesByColumn = {}
    for response in responses:
        keys = _get_row_keys(response, key_columns)
        indices_by_key = {key: index for index, key in enumerate(keys)}
        if len(indices_by_key) < len(keys) or indices_by_key.keys() != set(first_keys):
            raise CarrotError(
                f"the responses of {url} for each {MAX_VARIABLES_PER_REQUEST} variables do not have one row for each "
                "of the same areas. Narrow the query with `predicates`, or request fewer variables."
            )
        row_order = [indices_by_key[key] for key in first_keys]
        columns |= {name: [values[index] for index in row_order] for name, values in response.items()}
    # The geography goes last, as in a single response.
    return {name: columns[name] for name in sorted(columns, key=lambda name: name in key_columns)}


def _get_row_keys(response: ValuesByColumn, key_columns: list[str]) -> list[tuple[object, ...]]:
    """Return each row's values in `key_columns`, which is empty for a query with no geography."""
    row_count = max(map(len, response.values()), default=0)
    return [tuple(response[name][index] for name in key_columns) for index in range(row_count)]


def _replace_sentinels(name: str, values: pa.Array) -> dict[str, pa.Array]:
    """Return the column with nulls instead of sentinels, and its reason column. Return {} if it has no sentinel."""
    import pyarrow as pa
    import pyarrow.compute as pc

    indices = pc.index_in(pc.replace_substring_regex(values, r"\.0*$", ""), pa.array(REASONS_BY_SENTINEL.keys()))
    if indices.null_count == len(indices):
        return {}
    reasons = pa.array(REASONS_BY_SENTINEL.values()).take(indices)
    return {name: pc.if_else(indices.is_null(), values, None), f"{name}{REASON_SUFFIX}": reasons}
