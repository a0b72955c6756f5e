"""A project of dataset steps in the OWID layout."""

import textwrap

import yaml

from tests.support.asset_project import AssetProject

STEP_PREAMBLE = """\
import pandas as pd
from carrot.datasets import *
paths = PathFinder(__file__)

def run(dest_dir):
"""
SNAPSHOT_URI = "snapshot://un/2024/pop.csv"
DVC_PATH = "snapshots/un/2024/pop.csv.dvc"


class DatasetProject(AssetProject):
    """An `AssetProject` with a DAG file and Python step scripts."""

    def write_dag(self, steps, *assets):
        """Write dag/main.yml, where `steps` maps step URIs to their dependencies, and a config with `assets`."""
        self.write("dag/main.yml", yaml.safe_dump({"steps": steps}))
        self.define_assets(*assets, dags=["dag/main.yml"])

    def write_step(self, step_path, body):
        """Write the script `etl/steps/data/<step_path>.py`, with `body` as the body of its `run` function."""
        return self.write(
            f"etl/steps/data/{step_path}.py", STEP_PREAMBLE + textwrap.indent(textwrap.dedent(body), "    ")
        )

    def run_for_error(self, *arguments):
        """Execute `run`, assert exit status 1, and return stderr with whitespace collapsed."""
        return " ".join(self.run_failing(*arguments).split())
