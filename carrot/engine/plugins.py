"""Loads custom tasks from plugin files, modules and entry points, and computes the version of their code."""

import ast
import site
import sys
import sysconfig
import traceback
from collections.abc import Callable
from importlib import import_module, invalidate_caches
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from carrot.engine.task import Task
from carrot.errors import CarrotError, ConfigError, wrap_user_code_error
from carrot.files import compute_digest

ENTRY_POINT_GROUP = "carrot.tasks"
# The tasks that `task` has registered in this process, by module name and then by `task_type`.
_tasks_by_module: dict[str, dict[str, type[Task]]] = {}
# The modules that plugins imported from the user's directories.
_user_modules: set[str] = set()
_code_versions: dict[type[Task], str] = {}


def task[TaskClass: type[Task]](name: str) -> Callable[[TaskClass], TaskClass]:
    """Return a decorator that registers a subclass of `carrot.Task` as the `task_type` `name`."""
    if not isinstance(name, str):
        raise TypeError('give the task a name, as in @carrot.task("my_task")')

    def register_task(task_class: TaskClass) -> TaskClass:
        if not (isinstance(task_class, type) and issubclass(task_class, Task)):
            raise TypeError(f"the task '{name}' must be a subclass of carrot.Task")
        _tasks_by_module.setdefault(task_class.__module__, {})[name] = task_class
        return task_class

    return register_task


def get_code_version(task_class: type[Task]) -> str:
    """Return the version of a task's code. It ignores carrot's release, since not all tasks can safely run twice."""
    return _code_versions.get(task_class, task_class.fingerprint_id)


def get_module_path(module: str) -> Path | None:
    """Return the file of an imported module, if it has one."""
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file) if file else None


def unload_plugins() -> None:
    """Forget the user's modules, so that the next load sees edits to a plugin and to its imports."""
    for name in _user_modules:
        sys.modules.pop(name, None)
        _tasks_by_module.pop(name, None)
    _user_modules.clear()
    invalidate_caches()


def load_plugin(name: str) -> tuple[dict[str, type[Task]], list[Path]]:
    """Import the file or module `name`. Return its tasks by `task_type`, and the source files of their code."""
    previous_modules, previous_tasks = set(sys.modules), dict(_tasks_by_module)
    directories = {Path.cwd(), Path(name).parent.absolute() if name.endswith(".py") else Path.cwd()}
    # As `python -m` does, so that a plugin can import its sibling modules.
    sys.path += [str(directory) for directory in directories if str(directory) not in sys.path]
    # Python's cache of bytecode would miss a second edit within a second.
    previous_setting, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        module = _import_file(Path(name)) if name.endswith(".py") else import_module(name)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"the plugin {name} cannot be loaded: {_format_import_error(error)}") from None
    finally:
        sys.dont_write_bytecode = previous_setting
        _user_modules.update(
            module_name
            for module_name in set(sys.modules) - previous_modules
            if _is_user_module(module_name, directories)
        )
    class_modules = {value.__module__ for value in vars(module).values() if isinstance(value, type)}
    task_modules = [
        module_name
        for module_name in _tasks_by_module
        if module_name not in previous_tasks
        or module_name in class_modules
        or f"{module_name}.".startswith(f"{module.__name__}.")
    ]
    files = sorted(set(filter(None, map(get_module_path, (module.__name__, *task_modules, *_user_modules)))))
    syntax_trees = [ast.dump(ast.parse(file.read_bytes())) for file in files if file.suffix == ".py"]
    tasks = {
        name: task_class for module_name in task_modules for name, task_class in _tasks_by_module[module_name].items()
    }
    _code_versions.update(dict.fromkeys(tasks.values(), compute_digest(sorted(syntax_trees))))
    return tasks, files


def _is_user_module(module: str, directories: set[Path]) -> bool:
    file = get_module_path(module)
    if not file or file.suffix != ".py" or module.partition(".")[0] == "carrot":
        return False
    libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    return any(map(file.is_relative_to, directories)) and not any(map(file.is_relative_to, libraries))


def load_entry_point_tasks() -> dict[str, type[Task]]:
    """Return the installed tasks. An entry point names a task class, or a module that registers tasks."""
    from importlib.metadata import entry_points

    tasks: dict[str, type[Task]] = {}
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        tasks |= load_plugin(entry_point.module)[0]
        if isinstance(task_class := entry_point.load(), type) and issubclass(task_class, Task):
            tasks[entry_point.name] = task_class
    return tasks


def _import_file(path: Path) -> ModuleType:
    spec = spec_from_file_location(f"carrot_plugin_{compute_digest(path.resolve())[:12]}", path.absolute())
    assert spec
    module, code = module_from_spec(spec), compile(path.read_bytes(), path.absolute(), "exec")
    _tasks_by_module.pop(module.__name__, None)
    sys.modules[module.__name__] = module
    exec(code, vars(module))
    return module


def _format_import_error(error: BaseException) -> str:
    internal_prefixes = (str(Path(__file__).parents[1]), str(Path(ast.__file__).parent), "<frozen")
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(internal_prefixes)
    ]
    location = f" ({frames[0].filename}:{frames[0].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{location}. Fix that, and run again."


def wrap_plugin_error(error: BaseException, task_class: type[Task]) -> CarrotError:
    """Return a `CarrotError` that locates `error` in the source file of `task_class`."""
    return wrap_user_code_error(error, get_module_path(task_class.__module__))
