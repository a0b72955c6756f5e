"""The `harmonize` command, which maps country names to canonical names."""

import json

import polars as pl

CANONICAL_NAME_BY_ALIAS = {
    "NA": "Namibia",
    "usa": "United States",
    "Côte d\u2019Ivoire": "Cote d'Ivoire",
    "Korea, Rep.": "South Korea",
    "Bolivia (Plurinational State of)": "Bolivia",
    "Democratic Republic of the Congo": "Democratic Republic of Congo",
    "St. Lucia": "Saint Lucia",
    "Türkiye": "Turkey",
    "Niger": "Niger",
}
MAPPING_FILE = "a.countries.json"


def run_harmonize(asset_project, *options, file="in.csv", status=1, answers=None):
    return asset_project.run_cli(
        "harmonize", file, "Country", MAPPING_FILE, *options, status=status, input=answers
    ).stdout


def test_harmonize_maps_known_aliases_and_lists_unmatched_names(asset_project):
    pl.DataFrame({"country": [*CANONICAL_NAME_BY_ALIAS, " usa ", None, "Germny"]}).write_ipc(
        asset_project.directory / "in.feather"
    )
    output = run_harmonize(asset_project, "--non-interactive", file="in.feather")
    assert json.loads(asset_project.read_text(MAPPING_FILE)) == CANONICAL_NAME_BY_ALIAS
    assert "Not mapped: Germny (perhaps Germany" in output


def test_harmonize_saves_answers_and_resumes(asset_project):
    asset_project.write("in.csv", "Country,n\nDeutschland,1\nEMEA,1\nGermny,1\nOther,1\nPeru,1\nZed,1\n")
    asset_project.write(MAPPING_FILE, '{"Peru": "Mine"}')
    run_harmonize(asset_project, answers="germany\n\n9\n1\nx\nq\n")
    assert json.loads(asset_project.read_text(MAPPING_FILE)) == {
        "Deutschland": "Germany",
        "Germny": "Germany",
        "Peru": "Mine",
    }
    assert json.loads(asset_project.read_text("a.excluded_countries.json")) == ["Other"]
    asset_project.write("regions.yml", "- {code: ZED, name: Zedland, aliases: [Zed], region_type: country}")
    output = run_harmonize(asset_project, "WHO", "--regions", "regions.yml", answers="EMEA (WHO)\n", status=0)
    assert ". EMEA (WHO)" in output and "Germny" not in output
    assert json.loads(asset_project.read_text(MAPPING_FILE))["Zed"] == "Zedland"


def test_harmonize_corrupt_mapping_fails_and_is_not_modified(asset_project):
    asset_project.write("in.csv", "Country\nPeru\n")
    asset_project.write(MAPPING_FILE, '{\n"a": "b",,}')
    output = asset_project.run_cli("harmonize", "in.csv", "Country", MAPPING_FILE, status=1).stderr
    assert f"{MAPPING_FILE}:2: not valid JSON" in output and asset_project.read_text(MAPPING_FILE).endswith(",,}")
