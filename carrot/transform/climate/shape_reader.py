"""Reads the ids and polygons of `shapes`, from a GDAL format, GeoParquet or delimited text.

GeoPandas reads the layers, fields and CRS of a GDAL format. It can load geometries only all at once, which takes
gigabytes for the US's ZCTAs, so they are streamed as batches of WKB from its engines, pyogrio and pyarrow.
"""

import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from zipfile import BadZipFile, ZipFile

import geopandas
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from carrot.arrays import trim_whitespace
from carrot.config.reader_options import ReaderOptions
from carrot.errors import InputError, suggest_name
from carrot.extract.readers.batch import MissingValues
from carrot.extract.readers.binary.text_conversion import format_as_text
from carrot.extract.readers.options import ReadOptions
from carrot.extract.readers.table import open_table
from carrot.transform.climate.geometry import WkbArray
from carrot.transform.climate.options import DELIMITED_SUFFIXES, ZonalOptions

# The id and the geometry of each shape.
type ShapeBatch = tuple[list[str], WkbArray]
# The requested fields, and each geometry as WKB.
type FeatureBatches = Iterator[tuple[pa.RecordBatch, pa.Array]]

SHAPES_PER_BATCH = 500
WKT_POLYGON_PATTERN = r"(?i)^(SRID=\d+;\s*)?(MULTI)?POLYGON[\sZM]*\("
ZCTA_FIELDS = [("ZCTA5CE20",), ("ZCTA5CE10",), ("ZCTA5CE00",), ("ZCTA5",), ("ZCTA",), ("ZIP",)]
# The Census Bureau's id fields, in the order in which they are tried.
ID_FIELDS_BY_GEOGRAPHY: dict[str, Sequence[tuple[str, ...]]] = {
    "zcta": ZCTA_FIELDS,
    "zip": ZCTA_FIELDS[::-1],
    "county": [
        *((f"STATEFP{census}", f"COUNTYFP{census}") for census in ("", "20", "10")),
        *((name,) for name in ("GEOID", "GEOID20", "GEOID10", "FIPS")),
        ("STATE", "COUNTY"),
        ("ST", "CO"),
    ],
}
# The parts of a Census code lose their leading zeros if they are stored as numbers.
CODE_DIGITS_BY_FIELD = {"STATE": 2, "COUNTY": 3, "TRACT": 6, "BLKGRP": 1, "BLOCK": 4}


class ShapeReader:
    """Reads the shapes of one asset in batches, with their ids as text."""

    def __init__(self, options: ZonalOptions) -> None:
        self.path, self._options = options.shapes, options
        self._file: CsvShapeFile | GeoParquetFile | GdalFile
        with self._translate_errors():
            if self.path.suffix.lower() in DELIMITED_SUFFIXES:
                self._file = CsvShapeFile(self.path, options.reader)
            elif self.path.suffix.lower().endswith("parquet"):
                self._file = GeoParquetFile(self.path)
            else:
                self._file = GdalFile(self.path, options.layer, allows_feature_id=bool(options.id_field))
        self.crs = options.shapes_crs or self._file.crs
        self.feature_count = max(self._file.feature_count, 1)
        self.id_fields = self._find_id_fields(self._file.fields)

    def read_batches(self) -> Iterator[ShapeBatch]:
        """Yield the shapes in the file's order."""
        offset = 0
        with self._translate_errors():
            for batch, wkb in self._file.read_batches(self.id_fields):
                id_parts = (self._format_ids(batch[field], field, offset) for field in self.id_fields)
                yield pc.binary_join_element_wise(*id_parts, "").to_pylist(), np.array(wkb.to_pylist(), object)
                offset += len(batch)

    def read_zones(self, zone_ids: set[str]) -> ShapeBatch:
        """Return all shapes that have one of `zone_ids`, as one batch."""
        shapes = (shape for batch in self.read_batches() for shape in zip(*batch, strict=True))
        ids, wkb = zip(*((zone_id, wkb) for zone_id, wkb in shapes if zone_id in zone_ids), strict=True)
        return list(ids), np.array(wkb, object)

    def _find_id_fields(self, fields: list[str]) -> list[str]:
        options, field_by_uppercase = self._options, {field.upper(): field for field in fields}
        defaults = [*ID_FIELDS_BY_GEOGRAPHY.get(options.geography.lower(), ()), (options.geography,)]
        for names in [options.id_field] if options.id_field else defaults:
            if all(name.upper() in field_by_uppercase for name in names):
                return [name if name in fields else field_by_uppercase[name.upper()] for name in names]
        missing_name = next((name for name in options.id_field if name.upper() not in field_by_uppercase), "")
        detail = f"has no field '{missing_name}'. Correct" if missing_name else "has no default id field. Set"
        raise InputError(f"{self.path} {detail} `id_field`. {suggest_name(missing_name, fields)}")

    def _format_ids(self, values: pa.Array, field: str, offset: int) -> pa.Array:
        """Return `values` as text, with the leading zeros of Census codes. `offset` shapes precede them."""
        file, digit_count = self._file, self._get_code_length(field)
        texts = pc.utf8_trim_whitespace(format_as_text(values))
        if (index := pc.index(texts, "").as_py()) >= 0:
            index += offset
            location = f"row {file.row_numbers[index]}" if isinstance(file, CsvShapeFile) else f"shape {index + 1}"
            raise InputError(f"{self.path}: {location} has no {field}. Give it one, or correct `id_field`.")
        if isinstance(file, CsvShapeFile) and digit_count:
            # A spreadsheet drops leading zeros. A column of three digits is another code, ZIP3.
            if len(self.id_fields) == 1 and file.get_max_length(field) < digit_count - 1:
                return texts
            texts = pc.replace_substring_regex(texts, r"^(\d+)\.0$", r"\1")
            return pc.if_else(pc.ascii_is_decimal(texts), pc.utf8_lpad(texts, digit_count, "0"), texts)
        if not (pa.types.is_integer(values.type) or pa.types.is_floating(values.type)):
            return texts
        if len(self.id_fields) == 1 or digit_count:
            return pc.utf8_lpad(texts, digit_count, "0")
        raise InputError(f"{self.path}: {field} is numeric, so joined ids could collide. Set `id_field` to one field.")

    def _get_code_length(self, field: str) -> int:
        """Return the number of digits in the codes of `field`, or 0 if it is unknown."""
        if len(self.id_fields) == 1:
            return 5 if self._options.geography.lower() in ID_FIELDS_BY_GEOGRAPHY else 0
        return next((count for prefix, count in CODE_DIGITS_BY_FIELD.items() if field.upper().startswith(prefix)), 0)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        except DataSourceError, DataLayerError, pa.ArrowException, OSError:
            raise InputError(
                f"{self.path} cannot be read as shapes, or is truncated. A shapefile needs its .shx and .dbf in the "
                "same directory or .zip, and that .zip cannot be inside another."
            ) from None


class GdalFile:
    """One layer of a file in any format that GDAL reads.

    Args:
        allows_feature_id: Whether to offer the ids of GeoJSON features as the field `id`, if there is no such field.
    """

    def __init__(self, path: Path, layer: str | None, allows_feature_id: bool) -> None:
        self._source = _find_gdal_path(path, layer) if path.suffix.lower() == ".zip" else path.absolute()
        layers = geopandas.list_layers(self._source).dropna()["name"].tolist()
        if not layers:
            raise InputError(f"{path} holds no shapes. Correct `shapes`.")
        if layer not in layers and (layer or len(layers) > 1):
            detail = f"has no layer '{layer}'" if layer else "needs `layer` to be set"
            raise InputError(f"{path} {detail}. {suggest_name(layer or '', layers)}")
        self._layer = layer or layers[0]
        info = geopandas.read_file_info(self._source, self._layer)
        # With no .cpg file, GDAL would not decode a shapefile's text.
        self._encoding = info["encoding"] if info["driver"] == "ESRI Shapefile" else None
        self._fid_field: str = info["fid_column"]
        if allows_feature_id and info["driver"] == "GeoJSON" and "id" not in info["fields"]:
            self._fid_field = self._fid_field or "id"
        self.crs: str | None = info["crs"]
        self.feature_count: int = info["features"]
        self.fields: list[str] = [*info["fields"], *filter(None, [self._fid_field])]

    def read_batches(self, fields: list[str]) -> FeatureBatches:
        """Yield the values of `fields`, and each feature's geometry as WKB."""
        needs_fids = self._fid_field in fields
        settings = {"return_fids": needs_fids, "encoding": self._encoding, "batch_size": SHAPES_PER_BATCH}
        with pyogrio.open_arrow(self._source, self._layer, columns=fields, use_pyarrow=True, **settings) as stream:
            metadata, reader = stream
            for batch in reader:
                if needs_fids and self._fid_field not in batch.column_names:
                    batch = batch.append_column(self._fid_field, batch[metadata["fid_column"]])
                yield batch, batch[metadata["geometry_name"] or "wkb_geometry"]


class GeoParquetFile:
    """A GeoParquet file whose geometries are WKB.

    Its metadata is read directly, because GeoPandas raises on an invalid CRS before `shapes_crs` can override it.
    """

    def __init__(self, path: Path) -> None:
        self._path, metadata = path, pq.read_metadata(path)
        geo_metadata = json.loads((metadata.metadata or {}).get(b"geo", "{}"))
        self._geometry_column = geo_metadata.get("primary_column")
        column_metadata = geo_metadata.get("columns", {}).get(self._geometry_column, {})
        if column_metadata.get("encoding") != "WKB":
            raise InputError(f"{path} is not GeoParquet with WKB geometries. Convert it to that.")
        # In GeoParquet, an absent `crs` means longitude and latitude, and a null one is unknown.
        crs = column_metadata.get("crs", "OGC:CRS84")
        self.crs: str | None = json.dumps(crs) if isinstance(crs, dict) else crs
        self.feature_count: int = metadata.num_rows
        self.fields = [name for name in metadata.schema.to_arrow_schema().names if name != self._geometry_column]

    def read_batches(self, fields: list[str]) -> FeatureBatches:
        """Yield the values of `fields`, and each row's geometry as WKB."""
        with pq.ParquetFile(self._path) as file:
            for batch in file.iter_batches(SHAPES_PER_BATCH, columns=[*fields, self._geometry_column]):
                yield batch, batch[self._geometry_column]


class CsvShapeFile:
    """A table with one column of geometries, as WKT, GeoJSON or hexadecimal WKB.

    It uses carrot's table reader and not GDAL's, so that reader options apply and errors name the row.
    """

    def __init__(self, path: Path, options: ReaderOptions) -> None:
        self._path = path
        with open_table(path, (), ReadOptions.from_config(options), all_columns=True) as table:
            batches = list(table.batches)
        for batch in batches:
            batch.raise_if_ragged(path)
        missing_values, columns = MissingValues(options.na_values), {}
        for key, index in table.column_indices.items():
            if (name := table.column_names[index].strip()) in columns:
                raise InputError(f"{path} has two columns named {name}. Rename one.")
            if name:
                chunks = [missing_values.replace_with_null(trim_whitespace(batch.columns[key])) for batch in batches]
                columns[name] = pa.chunked_array(chunks, pa.string())
        self._table = pa.table(columns)
        self.row_numbers = [row_number for batch in batches for row_number in batch.row_numbers.tolist()]
        self._geometry_column = self._find_geometry_column()
        projection_path = path.with_suffix(".PRJ" if path.suffix.isupper() else ".prj")
        self.crs = projection_path.read_text("latin-1") if projection_path.is_file() else None
        self.feature_count = len(self._table)
        self.fields = [name for name in columns if name != self._geometry_column]

    def get_max_length(self, field: str) -> int:
        """Return the length of the longest value of `field`."""
        return pc.max(pc.utf8_length(self._table[field])).as_py() or 0

    def read_batches(self, fields: list[str]) -> FeatureBatches:
        """Yield the values of `fields`, and each row's geometry as WKB."""
        row_numbers = iter(self.row_numbers)
        for batch in self._table.to_batches(SHAPES_PER_BATCH):
            texts = batch[self._geometry_column].to_pylist()
            geometries = [self._parse_geometry(text, next(row_numbers)) for text in texts]
            yield batch.select(fields), pa.array(shapely.to_wkb(np.array(geometries, object)))

    def _find_geometry_column(self) -> str:
        names: list[str] = self._table.column_names
        candidates = [name for name in names if name.upper() == "WKT"]
        candidates = candidates or [name for name in names if name.upper().startswith("_WKT")]
        candidates = candidates or [
            name for name in names if pc.any(pc.match_substring_regex(self._table[name], WKT_POLYGON_PATTERN)).as_py()
        ]
        if len(candidates) != 1:
            raise InputError(
                f"{self._path} has {len(candidates)} columns of shapes. Give the one to use the name WKT or, if the "
                "header is on another row, set `reader: {header_row: N}`."
            )
        return candidates[0]

    def _parse_geometry(self, text: str | None, row_number: int) -> shapely.Geometry | None:
        if text is None:
            return None
        try:
            if text.startswith("{"):
                return shapely.from_geojson(text)
            # With "fix", an unreadable geometry is None. The second, strict call then raises.
            if text.startswith("0"):
                return shapely.from_wkb(text, on_invalid="fix") or shapely.from_wkb(text)
            wkt = text.partition(";")[2] if text[:5].upper() == "SRID=" else text
            return shapely.from_wkt(wkt, on_invalid="fix") or shapely.from_wkt(wkt)
        except shapely.errors.ShapelyError, NotImplementedError:
            raise InputError(
                f"{self._path}, row {row_number}, column {self._geometry_column}: the value is not a valid geometry. "
                "Export the shapes again: a spreadsheet truncates values at 32,767 characters."
            ) from None


def _find_gdal_path(path: Path, layer: str | None) -> str | Path:
    """Return GDAL's path to the shapefile or geodatabase in an archive. GeoPandas searches only the top level."""
    try:
        with ZipFile(path) as archive:
            matches = (re.match(r"(?i)(?!__MACOSX).*(\.shp$|\.gdb(?=/))", name) for name in archive.namelist())
    except BadZipFile:
        raise InputError(f"{path} is not a zip archive, or is truncated. Replace it.") from None
    member_by_layer = {Path(match[0]).stem: match[0] for match in matches if match}
    if len(member_by_layer) > 1 and layer not in member_by_layer:
        raise InputError(f"{path} holds several layers. Set `layer`. {suggest_name(layer or '', member_by_layer)}")
    member = member_by_layer.get(layer or "") or next(iter(member_by_layer.values()), None)
    return f"/vsizip/{{{path.absolute()}}}/{member}" if member else path.absolute()
