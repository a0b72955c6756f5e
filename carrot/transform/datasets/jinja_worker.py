"""The entry point of the child process that evaluates Jinja templates, one JSON request for each line of stdin.

Jinja's sandbox blocks access to Python's internals, but limits neither time nor memory. Even
compiling a template evaluates its constant expressions, so that also happens here.
"""

import json
import resource
import signal
import sys
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

from jinja2 import StrictUndefined, Template, TemplateRuntimeError
from jinja2.meta import find_undeclared_variables
from jinja2.sandbox import SandboxedEnvironment

MAX_MEMORY_BYTES = 512 << 20
MAX_REQUEST_CPU_SECONDS = 2
MAX_TOTAL_CPU_SECONDS = 300
MAX_OUTPUT_LENGTH = 1_000_000


def raise_template_error(message: str) -> NoReturn:
    """Implement `raise(...)`, with which a template rejects a dimension value."""
    raise TemplateRuntimeError(message)


ENVIRONMENT = SandboxedEnvironment(
    block_start_string="<%",
    block_end_string="%>",
    variable_start_string="<<",
    variable_end_string=">>",
    comment_start_string="<#",
    comment_end_string="#>",
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=StrictUndefined,
)
ENVIRONMENT.globals["raise"] = raise_template_error
# The caller converts the output of a template that uses this filter to a number.
ENVIRONMENT.filters["as_value"] = str


@cache
def compile_template(source: str) -> Template:
    """Return the compiled template, which is cached for other dimension values."""
    return ENVIRONMENT.from_string(source)


def evaluate_request(source: str, context: dict[str, Any] | None) -> str | list[str]:
    """Return the rendered template or, if `context` is None, the names of its free variables."""
    if context is None:
        return sorted(find_undeclared_variables(ENVIRONMENT.parse(source)))
    output = compile_template(source).render(context).strip()
    if len(output) > MAX_OUTPUT_LENGTH:
        raise TemplateRuntimeError(f"the output has more than {MAX_OUTPUT_LENGTH:,} characters")
    return output


def main() -> None:
    """Respond to requests until stdin closes. A signal ends the process at a CPU time limit."""
    limits = {resource.RLIMIT_AS: MAX_MEMORY_BYTES, resource.RLIMIT_CPU: MAX_TOTAL_CPU_SECONDS}
    for limit_type, limit in limits.items():
        # This fails if the inherited hard limit is lower.
        with suppress(ValueError):
            resource.setrlimit(limit_type, (limit, limit))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_VIRTUAL, MAX_REQUEST_CPU_SECONDS)
        try:
            response = {"result": evaluate_request(*json.loads(line))}
        except MemoryError:
            response = {"error": f"it needs more than {MAX_MEMORY_BYTES >> 20} MB of memory"}
        except Exception as error:
            response = {"error": str(error)[:200].rstrip(".") or type(error).__name__}
        print(json.dumps(response), flush=True)


if __name__ == "__main__":
    main()
