"""Renders the Jinja templates in metadata, which OWID writes as `<% if x %><< x >><% endif %>`.

A template's variables are the dimensions of its table. Templates are evaluated in the `jinja_worker` process.
"""

import json
import re
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cached_property
from typing import Any

from carrot.errors import CarrotError
from carrot.transform.datasets.metadata import Metadata

MAX_TOTAL_OUTPUT_LENGTH = 200_000_000
JINJA_DELIMITER = re.compile(r"<%|<<|<#.*#>", re.DOTALL)
# In JSON, a template is an object with only this key.
TEMPLATE_KEY = "$template"
TEXT_KEYS = ("title", "description", "unit", "short_unit")
NUMBER_KEYS = ("numDecimalPlaces", "numSignificantFigures")
BOOLEANS = {"true": True, "false": False}


class MetadataTemplate(str):
    """This type marks a string from a .meta.yml that contains Jinja, so no string from a data file is ever rendered."""

    __slots__ = ()


def mark_templates(value: Any) -> Any:
    """Return `value` with each string that contains Jinja as a `MetadataTemplate`."""
    if isinstance(value, dict):
        return {key: mark_templates(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(mark_templates, value))
    return MetadataTemplate(value) if isinstance(value, str) and JINJA_DELIMITER.search(value) else value


def encode_templates(value: Any) -> Any:
    """Return `value` as JSON values from which `decode_template` restores each `MetadataTemplate`."""
    if isinstance(value, dict):
        return {key: encode_templates(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(encode_templates, value))
    return {TEMPLATE_KEY: value} if isinstance(value, MetadataTemplate) else value


def decode_template(mapping: Metadata) -> Metadata | MetadataTemplate:
    """Restore a template that `encode_templates` encoded. This is an `object_hook` for `json.loads`."""
    return MetadataTemplate(mapping[TEMPLATE_KEY]) if TEMPLATE_KEY in mapping else mapping


class TemplateRenderer(AbstractContextManager["TemplateRenderer"]):
    """The renderer evaluates templates in a resource-limited child process, which starts on first use.

    Each `location` parameter describes the value for error messages, such as "column births.rate".
    """

    def __init__(self) -> None:
        self._exit_stack = ExitStack()
        self._results: dict[tuple[str, str], Any] = {}
        self._output_length = 0

    def __exit__(self, *exception_info: object) -> None:
        with suppress(BrokenPipeError):
            self._exit_stack.close()

    def find_variables(self, value: Any, location: str) -> set[str]:
        """Return the free variables of all templates in `value`."""
        templates = _iterate_templates(value)
        return {name for template in templates for name in self._evaluate_template(template, None, location)}

    def drop_dependent_keys(self, metadata: Metadata, variables: Collection[str], location: str) -> Metadata:
        """Return `metadata` without the keys, at any depth, whose values use one of `variables`."""
        result = {}
        for key, value in metadata.items():
            key_location = f"`{key}` of {location}"
            if isinstance(value, dict):
                result[key] = self.drop_dependent_keys(value, variables, key_location)
            elif self.find_variables(value, key_location).isdisjoint(variables):
                result[key] = value
        return result

    def render_metadata(self, metadata: Metadata, dimensions: Mapping[str, Any], location: str) -> Metadata:
        """Return `metadata` with all of its templates rendered for these dimension values.

        Raises:
            CarrotError: A template is invalid, uses an undefined variable, or exceeds a limit.
        """
        result = {}
        for key, value in metadata.items():
            rendered = self._render_value(key, value, dimensions, f"`{key}` of {location}")
            if rendered is not None or value is None:
                result[key] = rendered
        return result

    def _render_value(self, key: str, value: Any, dimensions: Mapping[str, Any], location: str) -> Any:
        """Return the rendered `value`, or None if it rendered as empty and must be omitted."""
        if isinstance(value, dict):
            return self.render_metadata(value, dimensions, location)
        if isinstance(value, list):
            pairs = [(item, self._render_value(key, item, dimensions, location)) for item in value]
            return [rendered for item, rendered in pairs if rendered == item or rendered not in (None, "", {})]
        if not isinstance(value, MetadataTemplate):
            # An expanded reference is a string, even if it refers to a number.
            is_number_text = key in NUMBER_KEYS and isinstance(value, str)
            return _parse_rendered_value(key, value, value) if is_number_text else value
        names = self.find_variables(value, location)
        context = {name: dimensions[name] for name in names if dimensions.get(name) is not None}
        return _parse_rendered_value(key, value, self._evaluate_template(value, context, location))

    def _evaluate_template(self, template: MetadataTemplate, context: Metadata | None, location: str) -> Any:
        """Return the output of `template` or, if `context` is None, the names of its free variables."""
        context_json = json.dumps(context, default=str, sort_keys=True)
        if (cache_key := (template, context_json)) not in self._results:
            response = self._send_request(f"[{json.dumps(template)}, {context_json}]")
            self._output_length += len(response.get("result", ""))
            if self._output_length > MAX_TOTAL_OUTPUT_LENGTH:
                response["error"] = f"all output exceeds {MAX_TOTAL_OUTPUT_LENGTH:,} characters"
            if "error" in response:
                raise CarrotError(
                    f"cannot render {location}: {response['error']}. Correct or override that key in the step's "
                    ".meta.yml. A template can use the table's dimensions, and `<< '<<' >>` gives a literal `<<`."
                )
            self._results[cache_key] = response["result"]
        return self._results[cache_key]

    def _send_request(self, request: str) -> Metadata:
        assert self._worker.stdin and self._worker.stdout
        with suppress(BrokenPipeError):
            print(request, file=self._worker.stdin, flush=True)
        if not (line := self._worker.stdout.readline()):
            return {"error": "it exceeded the limit on CPU time or memory"}
        return dict(json.loads(line))

    @cached_property
    def _worker(self) -> subprocess.Popen[str]:
        command = [sys.executable, "-P", "-m", "carrot.transform.datasets.jinja_worker"]
        return self._exit_stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        )


def _iterate_templates(value: Any) -> Iterator[MetadataTemplate]:
    if isinstance(value, MetadataTemplate):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_templates(item)


def _parse_rendered_value(key: str, template: str, output: str) -> Any:
    """Return `output` as a string, a boolean or a number, or None if a number is expected and `output` is empty."""
    if key in TEXT_KEYS:
        return output
    if key in NUMBER_KEYS or "as_value" in template:
        for number_type in (int, float):
            with suppress(ValueError):
                return number_type(output)
        if not output:
            return None
    return BOOLEANS.get(output.lower(), output)
