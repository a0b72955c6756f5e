"""The tasks `gridmet` and `census_shapes`, which build the URL of a public file and download it."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, field_validator, model_validator

from carrot.config.base import UserPath
from carrot.engine.context import Context
from carrot.errors import suggest_name
from carrot.extract.download import BaseDownloadTask
from carrot.extract.urls import WebUrl

# The name of each band's variable in gridMET's yearly files.
GRIDMET_BANDS = {
    **dict.fromkeys(("tmmx", "tmmn"), "air_temperature"),
    **dict.fromkeys(("rmax", "rmin"), "relative_humidity"),
    **dict.fromkeys(("pet", "etr"), "potential_evapotranspiration"),
    "pr": "precipitation_amount",
    "sph": "specific_humidity",
    "srad": "surface_downwelling_shortwave_flux_in_air",
    "vs": "wind_speed",
    "th": "wind_from_direction",
    "vpd": "mean_vapor_pressure_deficit",
    "bi": "burning_index_g",
    "erc": "energy_release_component-g",
    "fm100": "dead_fuel_moisture_100hr",
    "fm1000": "dead_fuel_moisture_1000hr",
}

FIRST_ZCTA_YEAR = 2000
# From this year on, each year has a county file. Before it, only those in `EARLY_COUNTY_FILES` do.
FIRST_ANNUAL_COUNTY_YEAR = 2008


class CensusFile(NamedTuple):
    """One shapefile on the Census Bureau's server."""

    path: str
    id_field: str
    # The year of its boundaries.
    year: int


EARLY_COUNTY_FILES = {
    1990: CensusFile("PREVGENZ/co/co90shp/co99_d90_shp.zip", "ST+CO", 1990),
    2000: CensusFile("PREVGENZ/co/co00shp/co99_d00_shp.zip", "STATE+COUNTY", 2000),
}


def find_nearest_shape_year(geography: str, year: int) -> int:
    """Return `year` if `geography` has shapes for it, and otherwise the nearest year that does."""
    if geography == "zcta":
        return max(year, FIRST_ZCTA_YEAR)
    if year >= FIRST_ANNUAL_COUNTY_YEAR:
        return year
    candidates = (FIRST_ANNUAL_COUNTY_YEAR, *sorted(EARLY_COUNTY_FILES, reverse=True))
    return min(candidates, key=lambda candidate: abs(candidate - year))


def get_county_file(year: int) -> CensusFile:
    """Return the generalized file of `year`, or its TIGER/Line file if it has only that."""
    id_field = "STATEFP+COUNTYFP"
    if year in EARLY_COUNTY_FILES:
        return EARLY_COUNTY_FILES[year]
    if year == 2010:
        return CensusFile("GENZ2010/gz_2010_us_050_00_500k.zip", "STATE+COUNTY", year)
    if year < 2013:
        directory = f"TIGER{year}" if year < 2010 else f"TIGER{year}/COUNTY"
        return CensusFile(f"{directory}/tl_{year}_us_county.zip", id_field, year)
    return CensusFile(_format_generalized_path(year, "county"), id_field, year)


def get_zcta_file(year: int, collection: str) -> CensusFile:
    """Return the file of `year`, or that of its decennial census if it has none.

    ZCTAs are delineated once for each census, so all years of a decade have the same areas.
    """
    census_year = year // 10 * 10
    suffix = f"{census_year % 100:02}"
    id_field = f"ZCTA5CE{suffix}"
    if year < 2010:
        if collection == "genz":
            return CensusFile("PREVGENZ/zt/z500shp/zt99_d00_shp.zip", "ZCTA", census_year)
        return CensusFile("TIGER2008/tl_2008_us_zcta500.zip", id_field, census_year)
    if collection == "genz":
        if year < 2013:
            return CensusFile("GENZ2010/gz_2010_us_860_00_500k.zip", "ZCTA5", census_year)
        file_year = year if year < 2020 else census_year
        return CensusFile(_format_generalized_path(file_year, f"zcta5{suffix}"), id_field, file_year)
    if year < 2012:
        return CensusFile("TIGER2010/ZCTA5/2010/tl_2010_us_zcta510.zip", id_field, census_year)
    directory = "ZCTA5" if year < 2020 else f"ZCTA5{suffix}"
    return CensusFile(f"TIGER{year}/{directory}/tl_{year}_us_zcta5{suffix}.zip", id_field, year)


def _format_generalized_path(year: int, layer: str) -> str:
    directory = "GENZ2013" if year == 2013 else f"GENZ{year}/shp"
    return f"{directory}/cb_{year}_us_{layer}_500k.zip"


class PublicFileDownload(BaseDownloadTask):
    """Downloads the file that a subclass names in `relative_url`, by default into `data/`."""

    base_url: WebUrl
    destination_file_path: UserPath | None = None

    @property
    def relative_url(self) -> str:
        raise NotImplementedError

    @property
    def url(self) -> str:
        return f"{self.base_url.rstrip('/')}/{self.relative_url}"

    @property
    def path(self) -> Path:
        return self.destination_file_path or Path("data", Path(self.relative_url).name)


class Gridmet(PublicFileDownload):
    """Downloads one band and year of gridMET. Each run checks for changes, since the last weeks are provisional."""

    fingerprint_id = "Gridmet"

    band: str
    year: Annotated[int, Field(ge=1979, le=9999)]
    base_url: WebUrl = "https://www.northwestknowledge.net/metdata/data"

    @field_validator("band")
    @classmethod
    def _validate_band(cls, band: str) -> str:
        if band not in GRIDMET_BANDS:
            raise ValueError(f"is not a gridMET band. {suggest_name(band, GRIDMET_BANDS).rstrip('.')}")
        return band

    @property
    def relative_url(self) -> str:
        return f"{self.band}_{self.year}.nc"


class CensusShapes(PublicFileDownload):
    """Downloads the Census Bureau's ZCTA or county boundaries for one year."""

    fingerprint_id = "CensusShapes"

    geography: Literal["zcta", "county"]
    year: Annotated[int, Field(ge=1900, le=9999)]
    # Applies to ZCTAs only.
    collection: Literal["tiger", "genz"] = "tiger"
    use_nearest_year: bool = False
    base_url: WebUrl = "https://www2.census.gov/geo/tiger"

    @model_validator(mode="after")
    def _validate_year(self) -> Self:
        nearest_year = find_nearest_shape_year(self.geography, self.year)
        if nearest_year != self.year and not self.use_nearest_year:
            raise ValueError(
                f"the Census Bureau has no {self.geography} shapes for {self.year}. Set `year` to "
                f"one that has them, such as {nearest_year}, or set `use_nearest_year: true`"
            )
        return self

    @property
    def relative_url(self) -> str:
        return self._file.path

    def get_parameters(self, context: Context) -> object:
        """Include the URL, so that the asset is stale if `year` resolves to another file."""
        return [super().get_parameters(context), self.url]

    def reads(self, context: Context) -> Iterable[Path]:
        """Declare no inputs, so that the file is downloaded once: a year's shapes never change."""
        return ()

    def run(self, context: Context) -> dict[str, Any]:
        return super().run(context) | {"id_field": self._file.id_field, "year": self._file.year}

    @property
    def _file(self) -> CensusFile:
        year = find_nearest_shape_year(self.geography, self.year)
        if self.geography == "county":
            return get_county_file(year)
        return get_zcta_file(year, self.collection)
