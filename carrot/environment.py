"""The `${NAME}` syntax for environment variables, shared by the config loader and by parameter templates."""

import os
import re

from carrot.errors import ConfigError

ENVIRONMENT_VARIABLE_PATTERN = re.compile(r"\$\{(?P<variable>[A-Za-z_][A-Za-z0-9_]*)\}")


def get_environment_variable(name: str) -> str:
    """Return the value of `${name}`, or raise `ConfigError` if the variable is not set."""
    if name not in os.environ:
        raise ConfigError(f"the environment variable {name} is not set. Export it first.")
    return os.environ[name]
