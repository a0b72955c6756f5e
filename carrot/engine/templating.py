"""Renders the `{{...}}` template variables and `${NAME}` environment variables in an asset's parameters."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from carrot.engine.schedules import PartitionWindow
from carrot.environment import ENVIRONMENT_VARIABLE_PATTERN, get_environment_variable
from carrot.errors import ConfigError, suggest_name
from carrot.files import compute_digest

NAME_REGEX = r"[^\W\d][\w./-]*"
# The syntax is a subset of Mustache. The last group matches other Mustache and Jinja syntax, to reject it.
TEMPLATE_PATTERN = re.compile(
    r"\{\{\s*#date\s*\}\}(?P<date>.{0,1000}?)\{\{\s*/date\s*\}\}"
    rf"|\{{\{{\{{\s*(?P<tripled>{NAME_REGEX})\s*\}}\}}\}}|\{{\{{\s*&?\s*(?P<name>{NAME_REGEX})\s*\}}\}}"
    rf"|{ENVIRONMENT_VARIABLE_PATTERN.pattern}"
    rf"|(?P<unsupported>\{{\{{\s*(?:[#^/!>]|{NAME_REGEX}\s*[|(\[])[^{{}}]{{0,200}}\}}\}})",
    re.DOTALL,
)
PLACEHOLDER_PATTERN = re.compile(r"carrot_value_([0-9]+)_")
DATE_SYNTAX = "{{#date}}VALUE|FORMAT{{/date}}"
RUN_VARIABLES = ("context.run_id", "utils.now")
PARTITION_VARIABLES = ("context.partition_key", "context.partition_window_start", "context.partition_window_end")
# A shorter value would match, and be redacted, all over unrelated text.
MIN_SECRET_LENGTH = 4
MAX_RENDERED_CHARACTERS = 50_000_000
MAX_DATE_CHARACTERS = 1000


@dataclass
class TextBudget:
    """Limits the total length of rendered text, which can grow exponentially through nested `params`."""

    used_characters: int = 0

    def add_text(self, text: str) -> None:
        """Count `text`, and raise `ConfigError` if the total exceeds `MAX_RENDERED_CHARACTERS`."""
        self.used_characters += len(text)
        if self.used_characters > MAX_RENDERED_CHARACTERS:
            message = f"the config's template variables expand to more than {MAX_RENDERED_CHARACTERS:,} characters"
            raise ConfigError(f"{message} in total. Use fewer params inside params.")


@dataclass
class TemplateContext:
    """The values that differ between runs of an asset, and a record of which ones its templates used."""

    run_timestamp: float = 0
    window: PartitionWindow | None = None
    # Returns the metadata of a parent's last run. It is None while the graph is built, when `placeholder` is rendered
    # for each value of that metadata.
    get_parent_metadata: Callable[[str], Mapping[str, Any]] | None = None
    placeholder: str = "unknown"
    # Rendering fills the remaining fields.
    referenced_parents: list[str] = field(default_factory=list)
    uses_run_time: bool = False
    secrets: dict[str, str] = field(default_factory=dict)


class TemplateValue(NamedTuple):
    """The value of a template variable."""

    text: str
    is_secret: bool = False


@dataclass(frozen=True)
class ParameterRenderer:
    """Evaluates template expressions. An invalid or unknown one raises `ConfigError`."""

    # By qualified name, such as `params.year`.
    variables: Mapping[str, TemplateValue]
    # An alias is an asset key with `_` for each `/`.
    asset_key_by_alias: Mapping[str, str] = field(default_factory=dict)
    template_context: TemplateContext = field(default_factory=TemplateContext)
    # False for text whose environment variables the config loader has already expanded.
    expands_environment: bool = True
    budget: TextBudget = field(default_factory=TextBudget)

    def render_text(self, text: str) -> str:
        """Return `text` with each template expression replaced by its value."""
        if TEMPLATE_PATTERN.search(text):
            self.budget.add_text(text)
        return TEMPLATE_PATTERN.sub(lambda match: self.evaluate_match(match).text, text)

    def evaluate_match(self, match: re.Match[str]) -> TemplateValue:
        """Return the value of one match of `TEMPLATE_PATTERN`, and record it if it is a secret."""
        if match["unsupported"]:
            raise ConfigError(f"{match[0]} is not supported template syntax. Write {{{{NAME}}}} or {DATE_SYNTAX}.")
        if match["date"] is not None:
            value = TemplateValue(self._render_date(match["date"]))
        elif name := match["name"] or match["tripled"]:
            value = self.variables.get(name) or TemplateValue(self._evaluate_run_variable(name))
        elif self.expands_environment:
            value = TemplateValue(get_environment_variable(match["variable"]), is_secret=True)
        else:
            value = TemplateValue(match[0])
        if value.is_secret and len(value.text) >= MIN_SECRET_LENGTH:
            self.template_context.secrets[value.text] = match[0]
        self.budget.add_text(value.text)
        return value

    def _evaluate_run_variable(self, name: str) -> str:
        context = self.template_context
        if name in RUN_VARIABLES:
            context.uses_run_time = True
            now = datetime.fromtimestamp(context.run_timestamp).isoformat()
            return now if name == "utils.now" else compute_digest(context.run_timestamp)[:8]
        if name in PARTITION_VARIABLES:
            if not (window := context.window):
                raise ConfigError(f"{{{{{name}}}}} needs the asset to be under `partitions`.")
            return (window.key, window.start.isoformat(), window.end.isoformat())[PARTITION_VARIABLES.index(name)]
        namespace, _, attribute = name.rpartition(".")
        if parent_key := self.asset_key_by_alias.get(namespace.replace("/", "_")):
            return self._evaluate_parent_variable(parent_key, attribute)
        valid_names = [*self.variables, *RUN_VARIABLES, *PARTITION_VARIABLES]
        if namespace not in ("", "params", "context", "utils") and not namespace.startswith("resource"):
            valid_names += [f"{alias}.{attribute}" for alias in self.asset_key_by_alias]
        raise ConfigError(f"the template variable {{{{{name}}}}} is unknown. {suggest_name(name, valid_names)}")

    def _evaluate_parent_variable(self, parent_key: str, name: str) -> str:
        context = self.template_context
        context.referenced_parents.append(parent_key)
        if context.get_parent_metadata is None:
            return context.placeholder
        if not (metadata := context.get_parent_metadata(parent_key)):
            raise ConfigError(
                f"a template variable needs the metadata of {parent_key}, which has none. Build it first."
            )
        if name not in metadata:
            raise ConfigError(f"the metadata of {parent_key} has no '{name}'. {suggest_name(name, metadata)}")
        value = metadata[name]
        return value if isinstance(value, str) else json.dumps(value)

    def _render_date(self, expression: str) -> str:
        value_template, separator, format_template = expression.partition("|")
        if not separator:
            raise ConfigError(f"write a date expression as {DATE_SYNTAX}.")
        context, reference_count = self.template_context, len(self.template_context.referenced_parents)
        text = self._render_date_argument(value_template)
        if context.get_parent_metadata is None and len(context.referenced_parents) > reference_count:
            return context.placeholder
        from dateutil.parser import parse

        # An hourly partition key has a hyphen before the hour.
        normalized_text = re.sub(r"^(\d{4}-\d\d-\d\d)-(?=\d\d:)", r"\1 ", text)
        try:
            timestamp = parse(normalized_text, default=datetime(1900, 1, 1))
        except ValueError, OverflowError:
            raise ConfigError(f"the date expression's {value_template.strip()} is not a date.") from None
        if not text[:4].isdigit() and timestamp != parse(normalized_text, dayfirst=True, default=timestamp):
            raise ConfigError(f"'{text}' could be day or month first. Write it as YYYY-MM-DD.")
        return timestamp.strftime(self._render_date_argument(format_template))

    def _render_date_argument(self, template: str) -> str:
        if len(text := self.render_text(template).strip()) > MAX_DATE_CHARACTERS:
            raise ConfigError(f"a date's value and format may each have at most {MAX_DATE_CHARACTERS:,} characters.")
        return text


class ParameterTemplate:
    """A parameter that its task renders itself, so that each value stays one shell word or one SQL literal."""

    def __init__(self, text: str, renderer: ParameterRenderer) -> None:
        self.text, self.renderer = text, renderer

    def insert_placeholders(self) -> tuple[str, list[re.Match[str]]]:
        """Return the text with an identifier in place of each template expression, and the expressions' matches.

        `PLACEHOLDER_PATTERN` matches such an identifier, and its group is the index into the matches.
        """
        matches: list[re.Match[str]] = []

        def add_placeholder(match: re.Match[str]) -> str:
            matches.append(match)
            return f"carrot_value_{len(matches) - 1}_"

        return TEMPLATE_PATTERN.sub(add_placeholder, self.text), matches


def redact_secrets(text: str, secrets: Mapping[str, str]) -> str:
    """Replace each secret value in `text` with its template expression, even where SQL has escaped its quotes."""
    for value in sorted(secrets, key=len, reverse=True):
        text = text.replace(value, secrets[value]).replace(value.replace("'", "''"), secrets[value])
    return text
