"""The entry point of the child process that runs a user's step or snapshot script. `StepProcess` starts it."""

import inspect
import runpy
import sys
from annotationlib import Format
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

from carrot.errors import CarrotError, TransientError, wrap_user_code_error
from carrot.transform.datasets.step_process import StepProcess, current_step
from carrot.transform.datasets.uris import StepUri


def main(json_path: Path) -> None:
    """Run the `StepProcess` in `json_path`, and write it back with its warnings and any error."""
    current_step.set(step := StepProcess.read_json(json_path))
    uri = StepUri.parse(step.uri)
    # Resolved now, because the step may change the working directory.
    code_directory = uri.get_sidecar_path("").parent.absolute()
    try:
        _run_step_code(uri, step.staging_path)
    except CarrotError as error:
        step.error_message, step.is_retryable = str(error), isinstance(error, TransientError)
    except (Exception, SystemExit) as error:
        if not isinstance(error, SystemExit) or error.code:
            wrapped_error = wrap_user_code_error(error, code_directory)
            step.error_message, step.has_logged_traceback = str(wrapped_error).replace(f"{Path.cwd()}/", ""), True
            print(wrapped_error.details)
    step.write_json(json_path)


def _run_step_code(uri: StepUri, staging_path: str) -> None:
    """Run a snapshot's script as `__main__`, or import a step's module and call its `run`."""
    code_path = uri.code_path.absolute()
    # Python's bytecode cache would miss a second edit within one second.
    sys.dont_write_bytecode, sys.argv = True, [str(code_path)]
    sys.path += [str(directory.absolute()) for directory in uri.module_search_path]
    if uri.is_snapshot:
        runpy.run_path(str(code_path), run_name="__main__")
        return
    spec = spec_from_file_location(f"carrot_step_{uri.short_name}", code_path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(run := getattr(module, "run", None)):
        raise CarrotError(f"{uri.code_path} has no function `run(dest_dir)`. Add it.")
    arguments = [staging_path] if inspect.signature(run, annotation_format=Format.STRING).parameters else []
    run(*arguments)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
