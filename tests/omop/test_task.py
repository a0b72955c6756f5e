"""`OmopTask` imports the build's data libraries only when it is asked to."""

import subprocess
import sys

WARM_UP_SCRIPT = """
import sys
from carrot.omop.task import OmopTask

print("polars" in sys.modules)
OmopTask.model_construct().preload_modules()
print("polars" in sys.modules, "carrot.omop.build.builder" in sys.modules)
"""


def test_warm_up_in_new_process_imports_builder():
    output = subprocess.check_output([sys.executable, "-c", WARM_UP_SCRIPT], text=True)
    assert output.splitlines() == ["False", "True True"]
