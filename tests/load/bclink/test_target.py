"""Behaviour specific to BCLink outputs, tested against fakes of its programs."""

import json
import shutil
import subprocess
import threading

from tests.support.daemon import wait_until
from tests.support.project import CARROT_EXECUTABLE
from tests.support.rules import make_events_in_year, write_clinic
from tests.support.targets import on_targets

pytestmark = on_targets("bclink")
LOAD_MANIFEST_PATH = "omop/.carrot-target/loads.json"
CONDITIONS = "condition_occurrence"
CARROT_CDM_CONFIG = """
settings:
  listen_for_changes: true
  clean: true
load: &load-bclink
  cache: Temp/cache/
  bclink:
    dry_run: false
    jobs_folder: host/jobs
transform:
  settings: &settings
    output: *load-bclink
    rules: {demo}/rules.json
  data:
    - input: {demo}/part2/
      <<: *settings
"""


def inject_fault(project, name):
    """Create the marker file that makes the fake host `discard`, `fail` or `hold` uploads of conditions."""
    return project.write(f"host/{name}.{CONDITIONS}", "")


def test_bclink_carrot_cdm_config_loads_demo(project, shared_data, daemon):
    project.write("config.yml", CARROT_CDM_CONFIG.format(demo=shared_data / "demo"))
    daemon.start()
    daemon.wait_for_log("Built omop")
    tables = ("person", "person_ids", "observation", CONDITIONS, "drug_exposure")
    counts = [project.query(f"SELECT count(*) FROM {table}")[0][0] for table in tables]
    assert counts == [39_952, 39_952, 47_633, 105_184, 48_030]
    assert project.run_subprocess("etl", "--config", "config.yml", "check-tables").returncode == 0


def test_bclink_settings_reach_commands_and_unmapped_tables_are_reported(project):
    tables = {"person": "ds100000", "person_ids": "ds100001"}
    project.settings |= {"user": "u", "gui_user": "g", "database": "d", "tables": tables}
    assert "create-tables" in write_clinic(project).run(status=1).output
    project.run("create-tables")
    assert f"{CONDITIONS} has no table in `bclink.tables`, so its 2 rows" in project.run().output
    assert project.read_commands("--create")[0] == (
        "dataset_tool --create --table=ds100000 --setname=DS100000 --user=g --form=PERSON d"
    )
    assert project.read_commands("--load")[1].startswith("dataset_tool --load --table=ds100000 --user=g")
    assert "datasettool2 list-updates --dataset=ds100000 --user=g --database=d" in project.read_commands()
    assert all(
        command.split()[1 :: len(command.split()) - 2] == ["--user=u", "d"]
        for command in project.read_commands("bc_sql")
    )
    assert project.query("SELECT source_subject, target_subject FROM ds100001") == [("1", "p1"), ("2", "p2")]


def test_bclink_existing_persons_keep_ids_and_rows(project):
    project.query("INSERT INTO person_ids VALUES (41, 'p2'), (42, 'other')")
    project.query("INSERT INTO person (person_id, year_of_birth) VALUES (41, 1900), (42, 1901)")
    assert "rows from another loader for 1 people" in write_clinic(project).run().output
    expected_births = [("other", "1901"), ("p1", "1980"), ("p2", "1900")]
    assert project.read_values("person", "person_id", "year_of_birth") == expected_births
    assert sorted(row["person_id"] for row in project.read_table(CONDITIONS)) == ["41", "43"]
    project.run("check-tables")


def test_bclink_dry_run_runs_no_command_and_reserves_no_ids(project):
    project.query("INSERT INTO person (person_id) VALUES (1)")
    project.settings["dry_run"] = True
    assert "Dry run: dataset_tool --load --table=person " in write_clinic(project).run().output
    assert not (project.home_directory / "commands").exists()
    assert (project.output / "person.tsv").exists()
    project.settings["dry_run"] = False
    write_clinic(project).run()
    assert [row["person_id"] for row in project.read_table("person")] == ["1", "2", "3"]


def test_bclink_discarded_rows_or_failed_job_fail_run_and_rerun_repairs(project):
    write_clinic(project)
    for name, message in (("discard", "discarded 1 rows"), ("fail", "failed. See")):
        marker = inject_fault(project, name)
        assert message in project.run(status=1).output
        marker.unlink()
    project.run()
    assert len(project.read_table(CONDITIONS)) == 2


def test_bclink_slow_job_times_out_and_is_not_uploaded_twice(project):
    project.settings["timeout"] = 3
    hold_marker = inject_fault(project, "hold")
    assert "has no report" in write_clinic(project).run(status=1).output
    threading.Timer(0.5, hold_marker.unlink).start()
    project.run()
    assert len(project.read_table(CONDITIONS)) == 2
    assert len(project.read_commands(f"--load --table={CONDITIONS}")) == 1


def test_bclink_unfinished_job_blocks_later_runs_until_it_ends(project):
    hold_marker = inject_fault(project, "hold")
    with start_run(write_clinic(project)) as process:
        wait_until((project.home_directory / f"held.{CONDITIONS}").exists)
        wait_until(lambda: '"is_queued": true' in read_load_manifest(project))
        process.kill()
    project.write_dump("d1", events=make_events_in_year(2021))
    project.settings["timeout"] = 2
    project.configure()
    assert "may still add rows" in project.run(status=1).output
    hold_marker.unlink()
    project.settings["timeout"] = 60
    project.configure()
    project.run()
    assert project.read_values(CONDITIONS, "condition_start_date") == ["2021-01-03", "2021-02-04"]


def test_bclink_clean_abandons_job_missing_from_queue(project):
    write_clinic(project).run()
    upload = {"table": CONDITIONS, "file": "gone.tsv", "earlier_jobs": [], "is_queued": True}
    manifest = json.loads(read_load_manifest(project)) | {"upload": upload, "serial": 1000}
    project.write(LOAD_MANIFEST_PATH, json.dumps(manifest))
    project.settings |= {"timeout": 3, "clean": True}
    project.configure()
    project.run()
    assert len(project.read_table(CONDITIONS)) == 2


def read_load_manifest(project):
    return (project.directory / LOAD_MANIFEST_PATH).read_text()


def test_bclink_ignores_report_of_external_upload(project):
    hold_marker = inject_fault(project, "hold")
    with start_run(write_clinic(project)) as process:
        wait_until((project.home_directory / f"held.{CONDITIONS}").exists)
        job_report = ">>> From: /other.tsv\n===Summary report===\n--> OK\n1 new row(s) inserted\n"
        project.write("host/jobs/job9/cover.9", job_report)
        project.write(f"host/updates.{CONDITIONS}", "9\tnow\tnow\t9\tOK\tINSERT\n")
        poll_count = len(project.read_commands("list-updates"))
        wait_until(lambda: len(project.read_commands("list-updates")) > poll_count + 1)
        hold_marker.unlink()
    assert process.returncode == 0


def start_run(project):
    command = [CARROT_EXECUTABLE, "etl", "--config", "config.yml"]
    return subprocess.Popen(command, cwd=project.directory, stdout=subprocess.DEVNULL)


def test_bclink_kill_during_upload_then_edit_is_reconciled(project):
    hold_marker = inject_fault(project, "hold")
    with start_run(write_clinic(project)) as process:
        wait_until((project.home_directory / f"held.{CONDITIONS}").exists)
        process.kill()
    project.write_dump("d1", events=make_events_in_year(2021))
    threading.Timer(1, hold_marker.unlink).start()
    project.run()
    assert project.read_values(CONDITIONS, "condition_start_date") == ["2021-01-03", "2021-02-04"]


def test_bclink_server_restart_during_upload_is_reconciled(project):
    hold_marker = inject_fault(project, "hold")
    with start_run(write_clinic(project)) as process:
        wait_until((project.home_directory / f"held.{CONDITIONS}").exists)
        with project.server.simulate_outage():
            hold_marker.unlink()
            assert process.wait() == 1
    project.run()
    assert len(project.read_table(CONDITIONS)) == 2


def test_bclink_reuploads_only_changed_persons(project):
    write_clinic(project).run()
    project.query("UPDATE person SET batch = 1; UPDATE person_ids SET batch = 1")
    project.write_dump("d2", people="id,sex,born\np2,F,1975-06-07\np3,M,1990-01-02\n")
    project.run()
    assert project.query("SELECT person_id FROM person WHERE batch = 1") == [(1,)]
    assert project.query("SELECT count(batch), count(*) FROM person_ids") == [(2, 3)]
    assert project.read_values("person", "gender_concept_id") == ["8507", "8532", "8532"]


def test_bclink_missing_host_column_is_reported(project):
    project.query(f"ALTER TABLE {CONDITIONS} DROP condition_source_value")
    assert "has no column condition_source_value, so" in write_clinic(project).run().output


def test_bclink_deleted_cache_causes_no_duplicate_upload(project):
    write_clinic(project).run()
    shutil.rmtree(project.output)
    project.run()
    assert len(project.read_table(CONDITIONS)) == 2
    assert len(project.read_commands("--load")) == 3
