"""A project whose conditions come from a query that joins diagnoses to stays."""

from tests.support.rules import PEOPLE, make_clinic_rules

STAYS = "stay,id,date\ns1,p1,2020-01-03\ns2,p2,2020-02-04\n"
DIAGNOSES = "stay,code\ns1,A\ns2,B\n"
JOIN_SQL = "SELECT d.*, s.id, s.date FROM diagnoses d LEFT JOIN stays s USING (stay)"
JOINED_CONDITIONS = [("p1", "2020-01-03", "A"), ("p2", "2020-02-04", "B")]


def configure_query(project, sql=JOIN_SQL, sources=None, **item_keys):
    """Write the clinic rules, and a config in which `sql` defines their table events.csv."""
    project.write_rules(make_clinic_rules())
    sources = sources or {}
    project.configure(sources=sources | {"events.csv": {"sql": sql} | sources.get("events.csv", {})}, **item_keys)


def write_join_project(project, sql=JOIN_SQL, sources=None, stays=STAYS, diagnoses=DIAGNOSES, **item_keys):
    """Write the dump `d1` and the config of `configure_query`, and return `project`."""
    project.write_dump("d1", people=PEOPLE, stays=stays, diagnoses=diagnoses)
    configure_query(project, sql, sources, **item_keys)
    return project


def read_conditions(project):
    """Return the sorted person, start date and source value of each condition."""
    return project.read_values("condition_occurrence", "person_id", "condition_start_date", "condition_source_value")


def read_summary(project, *columns, file="events.csv"):
    """Return `columns` of the first row of the summary report for `file`."""
    return next(tuple(row[name] for name in columns) for row in project.read_report("summary") if row["file"] == file)
