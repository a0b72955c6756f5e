"""`zonal_statistics` with shapes from a CSV file of WKT or WKB geometries."""

import numpy as np
import pytest
import shapely
from pyproj import CRS, Transformer

WEST_BOX, EAST_BOX = shapely.box(0, 0, 1, 1), shapely.box(1, 0, 2, 1)


@pytest.fixture
def grid_project(climate_project):
    climate_project.write_grid([[1.0, 2.0], [3.0, 4.0]])
    return climate_project


def compute_zonal_rows(climate_project, content, **params):
    path = climate_project.directory / "shapes.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return climate_project.run_zonal(shapes="shapes.csv", **params).rows()


@pytest.mark.parametrize(
    "template",
    [
        'id,WKT\na,"{0}"\nb,"{1}"\n',
        "\ufeffid;wkt\r\na;{0}\r\n;\r\nb;{1}",
        'Areas of the study\n\nid,geometry\n a ,"{0}"\nb,"SRID=4326;{1}"\n',
        "sep=|\nid|WKT\na|{0}\nb|{1}\n",
        "id,WKT\na,{0.wkb_hex}\nb,{1.wkb_hex}\n",
    ],
)
def test_csv_shapes_export_variants_give_same_result(grid_project, template):
    assert compute_zonal_rows(grid_project, template.format(WEST_BOX, EAST_BOX)) == [("a", 1), ("b", 2)]


def test_csv_shapes_reader_options_apply(grid_project):
    content = f"Léon^{WEST_BOX}\nb^none\n".encode("cp1252")
    reader = {"encoding": "cp1252", "separator": "^", "column_names": ["id", "WKT"], "na_values": ["none"]}
    assert compute_zonal_rows(grid_project, content, reader=reader) == [("Léon", 1), ("b", None)]


@pytest.mark.parametrize(
    ("header", "ids", "geography", "expected"),
    [
        ("county", ["6037", "48201"], "county", ["06037", "48201"]),
        ("STATE,COUNTY", ["6,37", "48,201"], "county", ["06037", "48201"]),
        (" county ", ["6037.0", "48201.0"], "county", ["06037", "48201"]),
        ("zip", ["601", "2818"], "zip", ["00601", "02818"]),
        ("zip", ["028", "606"], "zip", ["028", "606"]),
        ("id", ["7", "0042"], "id", ["7", "0042"]),
    ],
)
def test_csv_shapes_census_codes_regain_leading_zeros(grid_project, header, ids, geography, expected):
    content = f'{header},WKT\n{ids[0]},"{WEST_BOX}"\n{ids[1]},"{EAST_BOX}"\n'
    assert [row[0] for row in compute_zonal_rows(grid_project, content, geography=geography)] == expected


def test_csv_shapes_prj_sidecar_sets_crs(grid_project):
    transformer = Transformer.from_crs(4326, 3857, always_xy=True)
    projected = shapely.transform(EAST_BOX.buffer(-0.1), transformer.transform, interleaved=False)
    grid_project.write("shapes.prj", CRS(3857).to_wkt("WKT1_ESRI"))
    assert compute_zonal_rows(grid_project, f'id,WKT\nb,"{projected}"\n') == [("b", 2)]


def test_csv_shapes_multi_megabyte_geometry_is_read(grid_project):
    angles = np.linspace(0, 2 * np.pi, 260_000, endpoint=False)
    circle = shapely.Polygon(np.c_[np.cos(angles), np.sin(angles)] / 3 + 0.5)
    content = f'id,WKT\na,"{circle.wkt}"\nb,"{EAST_BOX}"\n'
    assert compute_zonal_rows(grid_project, content) == [("a", 1), ("b", 2)]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (f'id,WKT\na,"{WEST_BOX}"\nb,"{EAST_BOX.wkt[:-9]}"\n', "row 3, column WKT: the value is not"),
        (f'id,WKT\na,"{WEST_BOX}"\nb,{EAST_BOX}\n', "row 3"),
        (f'id,a,b\na,"{WEST_BOX}","{EAST_BOX}"\n', "has 2 columns of shapes"),
        (f'id,id,WKT\na,b,"{WEST_BOX}"\n', "has two columns named id"),
        (f'id,WKT\na,"{WEST_BOX}"\n,"{EAST_BOX}"\n', "row 3 has no id"),
        ("id,name\na,b\n", "has 0 columns of shapes"),
    ],
)
def test_csv_shapes_unreadable_geometry_fails(grid_project, content, expected_message):
    grid_project.write("shapes.csv", content)
    assert expected_message in grid_project.run_for_error(shapes="shapes.csv")
