"""The `socrata` task, which extracts one dataset from a Socrata portal into raw and clean tables."""

import re
from typing import Annotated

from pydantic import BeforeValidator, Field, field_validator

from carrot.extract.portals.socrata import SocrataSource
from carrot.extract.urls import WebUrl
from carrot.transform.open_data.task import OpenDataTask


def _parse_domain_url(domain: object) -> str:
    text = str(domain).strip().rstrip("/")
    return text if "://" in text else f"https://{text}"


class SocrataTask(OpenDataTask):
    """This task keeps one dataset of a Socrata portal in the warehouse."""

    fingerprint_id = "SocrataTask"

    table_id: str
    """The id at the end of the dataset's URL, such as `ydr8-5enu`."""
    domain: Annotated[WebUrl, BeforeValidator(_parse_domain_url)] | None = None
    """The portal's host name or base URL. By default, it is looked up at `catalog_url`."""
    app_token: str = ""
    """An app token. With one, carrot uses the SODA 3 API, and otherwise SODA 2."""
    page_size: Annotated[int, Field(ge=1)] = 50_000
    """The number of rows per request. Older endpoints return at most 50,000."""
    catalog_url: WebUrl = "https://api.us.socrata.com/api/catalog/v1"
    """The URL of Socrata's catalog API."""

    @field_validator("table_id")
    @classmethod
    def _validate_table_id(cls, text: str) -> str:
        if not re.fullmatch(r"[a-z0-9]{4}-[a-z0-9]{4}", table_id := text.strip().lower()):
            raise ValueError("must be like ydr8-5enu, as at the end of the dataset's URL")
        return table_id

    def get_request_params(self) -> object:
        return [self.table_id, self.domain]

    def create_source(self) -> SocrataSource:
        token = self.app_token.strip()
        return SocrataSource(self.table_id, self.domain, self.catalog_url, token, self.page_size, self.timeout)
