"""`person_id_prefix`, which separates the source person ids of different sites."""

import shutil

import pytest
import yaml

from tests.support.rules import make_clinic_rules

SOURCE_IDS = [str(number) for number in range(1, 13)]


def write_site(project, directory, birth_year):
    people = "".join(f"{source_id},F,{birth_year}-01-02\n" for source_id in SOURCE_IDS)
    project.write(f"{directory}/people.csv", "id,sex,born\n" + people)
    project.write(f"{directory}/events.csv", f"id,date,code\n1,{birth_year + 30}-01-03,A\n")


def configure_sites(project, *sites, **keys):
    """Write a config with one item for each `(input, person_id_prefix)` pair in `sites`."""
    project.write_rules(make_clinic_rules())
    common_keys = {"rules": "rules.json", "output": "omop"} | keys
    items = [common_keys | {"input": path, "person_id_prefix": prefix} for path, prefix in sites]
    data = items if len(items) > 1 else items[0]
    project.write("config.yml", yaml.safe_dump({"transform": {"data": data}}))


def test_prefix_ends_quarantine_of_colliding_ids(project):
    write_site(project, "north", 1950)
    write_site(project, "south", 1980)
    configure_sites(project, ("north", ""), ("south", ""), keep_source_ids=True)
    assert "`person_id_prefix`" in project.run(status=1).stderr
    original_rows = project.read_table("person_ids")

    configure_sites(project, ("north", ""), ("south", "S-"), keep_source_ids=True)
    project.run()
    assert project.read_table("person_ids")[: len(SOURCE_IDS)] == original_rows
    assert project.read_values("person", "person_source_value", "year_of_birth") == sorted(
        [(source_id, "1950") for source_id in SOURCE_IDS] + [(f"S-{source_id}", "1980") for source_id in SOURCE_IDS]
    )
    assert project.read_values("condition_occurrence", "person_id", "condition_start_date") == [
        ("1", "1980-01-03"),
        ("S-1", "2010-01-03"),
    ]


def test_prefix_change_is_reversible(project):
    write_site(project, "dumps/d1", 1950)
    configure_sites(project, ("dumps", ""))
    project.run()
    original_rows = project.read_table("person")
    configure_sites(project, ("dumps", "N-"))
    assert "`person_id_prefix` changed for dumps/d1" in project.run().stderr
    assert project.read_values("person", "person_id") == sorted(f"N-{source_id}" for source_id in SOURCE_IDS)
    configure_sites(project, ("dumps", ""))
    project.run()
    assert project.read_table("person") == original_rows


@pytest.mark.parametrize("is_state_lost", [False, True])
def test_prefix_change_with_missing_dump_fails(project, is_state_lost):
    write_site(project, "dumps/d1", 1950)
    configure_sites(project, ("dumps", "N-"))
    project.run()
    shutil.rmtree(project.directory / "dumps/d1")
    if is_state_lost:
        shutil.rmtree(project.directory / ".carrot")
    project.write("dumps/d2/people.csv", "id,sex,born\n1,F,1950-01-02\n")
    configure_sites(project, ("dumps", "S-"))
    assert "is gone and was mapped with 'N-'" in project.run(status=1).stderr
    configure_sites(project, ("dumps", "N-"))
    project.run()
    assert len(project.read_table("person")) == len(SOURCE_IDS)


def test_prefix_applies_to_exclusion_list_and_person_id_map(project):
    write_site(project, "north", 1950)
    write_site(project, "south", 1980)
    project.write("ids.csv", "SOURCE_SUBJECT,TARGET_SUBJECT\nN.1,500\n")
    project.write("optouts.csv", "id\ns.001\n")
    keys = {"person_id_map": "ids.csv", "exclude_persons": {"file": "optouts.csv", "column": "id"}}
    configure_sites(project, ("north", "N."), ("south", "S."), **keys)
    project.run()
    assert [row["person_id"] for row in project.read_table("condition_occurrence")] == ["500"]


@pytest.mark.parametrize("south_prefix", ["", "S-"])
def test_prefix_added_does_not_publish_excluded_person(project, south_prefix):
    write_site(project, "north", 1950)
    project.write("south/people.csv", "id,sex,born\nx,F,1980-01-02\n")
    project.write("optouts.csv", "id\n1\n")
    exclusion_config = {"file": "optouts.csv", "column": "id"}
    configure_sites(project, ("north", ""), exclude_persons=exclusion_config)
    project.run()
    configure_sites(project, ("north", "N-"), ("south", south_prefix), exclude_persons=exclusion_config)
    assert "1 people only without their `person_id_prefix`" in project.run(status=1).stderr
    assert project.read_table("condition_occurrence") == []


def test_numeric_prefixes_produce_unmasked_ids(project):
    write_site(project, "north", 1950)
    write_site(project, "south", 1980)
    configure_sites(project, ("north", 10), ("south", 20), no_mask_person_id=True)
    project.run()
    assert [row["person_id"] for row in project.read_table("condition_occurrence")] == ["101", "201"]


@pytest.mark.parametrize(
    ("sites", "keys", "message"),
    [
        ([("north", "N-")], {"no_mask_person_id": True}, "must be a whole number"),
        ([("north", "A"), ("south", "A1")], {}, "neither starts with the other"),
        ([("north", ""), ("south", "1")], {}, "neither starts with the other"),
        ([("north", "N-"), ("north", "S-")], {}, "published twice"),
        ([("north", " N")], {}, "no space at either end"),
    ],
)
def test_unsafe_prefix_is_config_error(project, sites, keys, message):
    configure_sites(project, *sites, **keys)
    assert message in project.run(status=2).stderr
