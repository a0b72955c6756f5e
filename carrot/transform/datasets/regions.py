"""Looks up the canonical name and the code of a country or region from any of its spellings."""

import re
from pathlib import Path

import pycountry
from rapidfuzz import fuzz, process

from carrot.config.base import ConfigModel, ConfigReader, StringList
from carrot.config.yaml_loader import YamlFile
from carrot.errors import ConfigError
from carrot.transform.datasets.naming import to_short_name

MAX_SUGGESTIONS = 5
MIN_SIMILARITY_SCORE = 55


class Region(ConfigModel):
    """A region is one entry of a regions file. With no `name`, it adds aliases to the earlier entry for `code`."""

    code: str
    name: str = ""
    aliases: StringList = ()


class RegionIndex:
    """The index combines ISO 3166, the bundled regions.yml and the user's regions file. Later entries take priority."""

    def __init__(self, user_regions_path: Path | None = None) -> None:
        self._names_by_code: dict[str, str] = {}
        self._codes_by_spelling: dict[str, str] = {}
        for country in map(dict, pycountry.countries):
            aliases = tuple(filter(None, map(country.get, ("name", "official_name", "alpha_2"))))
            name = country.get("common_name", country["name"])
            self._add_region(Region(code=country["alpha_3"], name=name, aliases=aliases))
        for path in filter(None, (Path(__file__).with_name("regions.yml"), user_regions_path)):
            self._load_regions(path)

    def get_code(self, name: str) -> str | None:
        """Return the code of the region whose canonical name is exactly `name`. An alias gives None."""
        code = self._codes_by_spelling.get(_normalize_spelling(name))
        return code if code and self._names_by_code[code] == name else None

    def find_canonical_name(self, raw_name: str) -> str | None:
        """Return the canonical name of the region that has `raw_name` as its name, code or alias."""
        return self._names_by_code.get(self._codes_by_spelling.get(_normalize_spelling(raw_name), ""))

    def suggest_names(self, raw_name: str) -> list[str]:
        """Return the canonical names of the regions that are spelled most like `raw_name`, best first."""
        # Codes are omitted, because two or three letters are a substring of too many names.
        spellings = [text for text in self._codes_by_spelling if len(text) > 3 and not text.startswith("owid ")]
        query = _normalize_spelling(raw_name)
        matches = process.extract(query, spellings, scorer=fuzz.WRatio, limit=30, score_cutoff=MIN_SIMILARITY_SCORE)
        names = (self._names_by_code[self._codes_by_spelling[spelling]] for spelling, _, _ in matches)
        return list(dict.fromkeys(names))[:MAX_SUGGESTIONS]

    def _load_regions(self, path: Path) -> None:
        reader = ConfigReader(file := YamlFile(path, "list of regions"))
        for index, item in enumerate(file.content if isinstance(file.content, list) else [None]):
            # OWID's regions.yml has further keys, which are ignored.
            entry = reader.parse_mapping(item, (index,))
            fields = {key: value for key, value in entry.items() if key in Region.get_keys()}
            if region := reader.parse_model(Region, fields, (index,)):
                self._add_region(region)
        if reader.errors:
            raise ConfigError(*reader.errors)

    def _add_region(self, region: Region) -> None:
        code = region.code
        name = self._names_by_code[code] = region.name or self._names_by_code.get(code, code)
        self._codes_by_spelling |= dict.fromkeys(map(_normalize_spelling, (code, name, *region.aliases)), code)


def _normalize_spelling(name: str) -> str:
    """Return a lookup key that ignores case, accents, punctuation and "the": `St. Lucia` gives `saint lucia`."""
    tokens = [token for token in re.split(r"_+", to_short_name(name.replace(".", ""))) if token not in ("", "the")]
    return " ".join("saint" if token == "st" else token for token in tokens) or name.casefold()
