"""Any history of dumps, edits, opt-outs and erasures gives the linked tables of a fresh run."""

import random

import pytest

from tests.support.erasure import find_traces, run_forget
from tests.support.linked_tables import (
    EXCLUDE_PERSONS,
    HEADERS,
    configure_hospital,
    count_content,
    delete_state_and_dumps,
    write_rows,
)
from tests.support.project import CliProject

PERSONS = [f"person{index}" for index in range(5)]
STEP_COUNT = 7


def draw_row(rng, file_stem):
    """Return a row from so few values that keys, addresses and whole rows recur."""
    person, day, number = rng.choice(PERSONS), rng.randint(1, 3), rng.randint(1, 2)
    street = rng.choice(["", "Elm Row", f"home of {person} {number}"])
    stay, code = rng.choice(["v1", "v2", ""]), rng.choice(["C", "P", "CP", "X"])
    return {
        "people": f"{person},1980-01-01,{street},{rng.choice(['k1', 'k2', ''])}",
        "sites": f"s{number},site {day},{rng.choice(['Elm Row', 'High Street'])}",
        "staff": f"k{number},name {day},s{rng.randint(1, 2)}",
        "stays": f"{person},{stay},2020-01-0{day} 08:00,{rng.choice(['', '2020-01-04 08:00'])},k{number},{day}",
        "events": f"{person},2020-01-0{day} 10:00,{code},{stay},{day}",
        "claims": f"{person},{stay},{number}",
        "notes": f"{person},2020-01-01,n{number},text {day}",
        "terms": f"{person},2020-01-01,n{number},term of {person},{code},{rng.choice(['', '', 'yes'])}",
    }[file_stem]


def draw_files(rng, old_files):
    """Return the rows by file of a dump that repeats some of `old_files`."""
    return {
        stem: [row for row in old_files.get(stem, []) if rng.random() < 0.7] + [draw_row(rng, stem) for _ in range(5)]
        for stem in rng.sample(list(HEADERS), 5)
    }


@pytest.mark.parametrize("seed", range(1, 4))
def test_linked_tables_random_history_equals_fresh_run(tmp_path, seed):
    rng, project, fresh = random.Random(seed), CliProject(tmp_path / "history"), CliProject(tmp_path / "fresh")
    item_keys = {"snapshots": seed % 4 == 3, "drop_duplicates": seed % 4 == 2}
    configure_hospital(project, exclude_persons=EXCLUDE_PERSONS, **item_keys)
    people = [f"{person},1980-01-01,," for person in ("retained", *PERSONS)]
    dumps, withheld, erased = {"d0": {}}, set(), set()
    project.write("optouts.csv", "id\n")
    for step, action in enumerate(["add", *rng.choices(["add", "add", "edit", "opt out", "forget"], k=STEP_COUNT)]):
        if action == "forget":
            erased.add(person := rng.choice(PERSONS))
            run_forget(project, person)
        elif action == "opt out":
            withheld.add(rng.choice(PERSONS))
            project.write("optouts.csv", "\n".join(["id", *sorted(withheld)]))
        else:
            name = f"d{step}" if action == "add" else rng.choice(list(dumps))
            files = draw_files(rng, rng.choice(list(dumps.values())))
            files["people"] = people + files.get("people", [])
            dumps[name] = dumps.get(name, {}) | files
            write_rows(project, name, **dumps[name])
        if project.run(status=None).exit_code:
            project.run("accept", f"dumps/{name}")
            project.run()
        content = count_content(project)
        assert find_traces(project, [f"of {person}" for person in erased]) == []
    for name, files in dumps.items():
        retained = {stem: [row for row in files[stem] if row[:7] not in withheld | erased] for stem in files}
        write_rows(fresh, name, **retained)
    configure_hospital(fresh, **item_keys)
    fresh.run()
    assert content == count_content(fresh)


@pytest.mark.parametrize("seed", range(1, 4))
def test_linked_tables_random_dumps_are_recovered_except_former_addresses(project, seed):
    rng, dumps, files = random.Random(seed), ["d0", "d1", "d2"], {}
    configure_hospital(project)
    # A key that finds no visit is not published, and so cannot be recovered.
    stays = [f"{person},{stay},2020-01-02 08:00,,,1" for person in PERSONS for stay in ("v1", "v2")]
    write_rows(project, "base", people=[f"{person},1980-01-01,," for person in PERSONS], stays=stays)
    for dump in dumps:
        files |= draw_files(rng, files)
        write_rows(project, dump, **files)
    project.run()
    content = count_content(project)
    delete_state_and_dumps(project, *rng.sample(dumps, seed))
    project.run()
    recovered = count_content(project)
    assert (list(recovered - content), [key for key in content - recovered if key[0] != "location"]) == ([], [])
