"""Loads a YAML file as dicts, lists and strings, and records the line number of every key and list item.

Every scalar stays a string until a config model gives it a type. A column named `no`, a directory named `2024` and the
missing value `NULL` therefore keep their spelling. A key whose value is null is omitted.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from carrot.environment import ENVIRONMENT_VARIABLE_PATTERN, get_environment_variable
from carrot.errors import ConfigError, format_os_error

# The keys and list indices that lead from the root of a file to a value.
type KeyPath = tuple[str | int, ...]
# The entries of a YAML mapping: for each key, its line number and its value.
type MappingEntries = dict[str, tuple[int, yaml.Node]]

MAX_FILE_BYTES = 20_000_000
MAX_VALUE_COUNT = 1_000_000
# A string may be copied or searched once for each alias of it, so a long string counts as several values.
CHARACTERS_PER_VALUE = 50
MAX_DEPTH = 50
# Replaces a value that cannot be read, so that errors in the rest of the file are reported too.
UNREADABLE_PLACEHOLDER = "(not readable)"
MERGE_TAG = "tag:yaml.org,2002:merge"
NULL_TAG = "tag:yaml.org,2002:null"


@dataclass
class ValueBudget:
    """Counts the values of a file and of all files that it includes, after aliases are expanded."""

    used_values: int = 0

    @property
    def is_exceeded(self) -> bool:
        return self.used_values > MAX_VALUE_COUNT


class YamlFile:
    """A parsed YAML file. Its data is in `content`, which is None for an empty file."""

    def __init__(self, path: Path, file_type: str = "config", budget: ValueBudget | None = None) -> None:
        """Read and parse `path`.

        Args:
            file_type: What error messages call the file. `${NAME}` is expanded only in a `config`.
            budget: The budget of the including file, if there is one.

        Raises:
            ConfigError: The file cannot be read, is not valid YAML, or exceeds a limit.
        """
        self.path, self._file_type = path, file_type
        self.line_numbers: dict[KeyPath, int] = {}
        # The errors that do not prevent the rest of the file from being read.
        self.errors: list[str] = []
        # The values that contain an environment variable, and so may be secrets.
        self.interpolated_paths: set[KeyPath] = set()
        self.budget = budget or ValueBudget()
        root = self._read_node_tree()
        self.content = self._convert_node(root, ()) if root else None

    def get_location(self, key_path: KeyPath) -> str:
        """Return the `file:line` of `key_path`, or of its nearest ancestor that is in the file."""
        while key_path and key_path not in self.line_numbers:
            key_path = key_path[:-1]
        return f"{self.path}:{self.line_numbers.get(key_path, 1)}"

    @cached_property
    def child_keys(self) -> dict[KeyPath, list[str | int]]:
        """The keys of each mapping and the indices of each list, including keys whose value is null."""
        keys_by_parent = defaultdict(list)
        for key_path in self.line_numbers:
            keys_by_parent[key_path[:-1]].append(key_path[-1])
        return keys_by_parent

    def _read_node_tree(self) -> yaml.Node | None:
        try:
            with self.path.open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
            if len(content) > MAX_FILE_BYTES:
                raise ConfigError(f"{self.path}: a {self._file_type} may be at most {MAX_FILE_BYTES:,} bytes.")
            self._check_size_limits(content)
            root: yaml.Node | None = yaml.compose(content, yaml.CSafeLoader)
        except OSError as error:
            raise ConfigError(f"Cannot read the {self._file_type} {format_os_error(error)}.") from None
        except yaml.MarkedYAMLError as error:
            # Newer versions of libyaml have their own depth limit, which can be hit before `MAX_DEPTH` is checked.
            if "nesting depth" in str(error.problem):
                raise self._create_depth_error() from None
            raise ConfigError(self._format_syntax_error(error, content)) from None
        except yaml.YAMLError:
            raise ConfigError(f"{self.path}: not readable as text. Save it as UTF-8.") from None
        return root

    def _check_size_limits(self, content: bytes) -> None:
        """Check the limits on the event stream: `yaml.compose` recurses without a limit, and builds every node."""
        depth = node_count = 0
        for event in yaml.parse(content, yaml.CSafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            node_count += isinstance(event, yaml.NodeEvent)
            if depth > MAX_DEPTH:
                raise self._create_depth_error()
            if self.budget.used_values + node_count > MAX_VALUE_COUNT:
                # This exhausts the shared budget, and raises.
                self._add_values_to_budget(depth, node_count)

    def _create_depth_error(self) -> ConfigError:
        hint = "Check for an alias inside the mapping or list that it refers to."
        return ConfigError(f"{self.path}: nested more than {MAX_DEPTH} deep. {hint}")

    def _format_syntax_error(self, error: yaml.MarkedYAMLError, content: bytes) -> str:
        # PyYAML's own message quotes the line, which may hold a password or a salt.
        line_indices = [mark.line for mark in (error.context_mark, error.problem_mark) if mark]
        error_line_number = line_indices[-1] + 1 if line_indices else 0
        lines = content.splitlines()
        for index in line_indices:
            if index < len(lines) and b"<<:*" in lines[index]:
                return f"{self.path}:{index + 1}: a merge needs a space. Write `<<: *name`."
        for line_number, line in enumerate(lines[:error_line_number], 1):
            if "\u00a0".encode() in line.partition(b"#")[0]:
                return f"{self.path}:{line_number}: the line has a no-break space. Replace it with a plain space."
        if "alias" in str(error.problem):
            hint = "Define the anchor (`&name`) above its first use."
        else:
            hint = "Indent with spaces, and quote text that starts with `*` or contains `: ` or `#`."
        return f"{self.path}:{error_line_number or 1}: not valid YAML: {error.problem}. {hint}"

    def _convert_node(self, node: yaml.Node, key_path: KeyPath) -> Any:
        self._add_values_to_budget(len(key_path))
        if isinstance(node, yaml.MappingNode):
            mapping = {}
            for key, (line_number, child) in self._merge_entries(node, len(key_path)).items():
                self.line_numbers[(*key_path, key)] = line_number
                if child.tag != NULL_TAG:
                    mapping[key] = self._convert_node(child, (*key_path, key))
            return mapping
        if isinstance(node, yaml.SequenceNode):
            for index, child in enumerate(node.value):
                self.line_numbers[(*key_path, index)] = child.start_mark.line + 1
            return [self._convert_node(child, (*key_path, index)) for index, child in enumerate(node.value)]
        self._add_text_to_budget(node.value)
        # An asset expands variables itself, so that each value stays one shell word or SQL literal.
        is_asset_template = key_path[:1] == ("assets",) and key_path[2:3] in (("params",), ("checks",))
        if key_path[-1:] == ("bash",) or is_asset_template or self._file_type != "config":
            return node.value
        if ENVIRONMENT_VARIABLE_PATTERN.search(node.value):
            self.interpolated_paths.add(key_path)
        return ENVIRONMENT_VARIABLE_PATTERN.sub(
            lambda match: self._expand_variable(match["variable"], node), node.value
        )

    def _merge_entries(self, node: yaml.MappingNode, depth: int) -> MappingEntries:
        """Return the entries of `node`, including those merged with `<<`. An explicit key overrides a merged one."""
        merged_entries: MappingEntries = {}
        explicit_entries: MappingEntries = {}
        for key, child in node.value:
            self._add_values_to_budget(depth)
            if key.tag == MERGE_TAG:
                # As in YAML, the first mapping of a list wins. As in PyYAML, a later `<<` key wins over an earlier one.
                for source in reversed(child.value if isinstance(child, yaml.SequenceNode) else [child]):
                    self._add_values_to_budget(depth)
                    if isinstance(source, yaml.MappingNode):
                        merged_entries |= self._merge_entries(source, depth + 1)
                    else:
                        self._add_error(key, "`<<` must name a mapping, as in `<<: *name`.")
            elif not isinstance(key, yaml.ScalarNode):
                self._add_error(key, "a key must be plain text. Put quotes around a value with `{`.")
            elif key.value in explicit_entries:
                first_line_number, _ = explicit_entries[key.value]
                self._add_error(key, f"'{key.value}' is already set on line {first_line_number}. Remove one.")
            else:
                self._add_text_to_budget(key.value)
                explicit_entries[key.value] = (key.start_mark.line + 1, child)
        return merged_entries | explicit_entries

    def _add_text_to_budget(self, text: str) -> None:
        self._add_values_to_budget(0, len(text) // CHARACTERS_PER_VALUE)

    def _add_values_to_budget(self, depth: int, value_count: int = 1) -> None:
        """Add `value_count` to the budget, and raise `ConfigError` if the budget or `depth` exceeds its limit."""
        self.budget.used_values += value_count
        if depth > MAX_DEPTH:
            raise self._create_depth_error()
        if self.budget.is_exceeded:
            raise ConfigError(
                f"{self.path}: more than {MAX_VALUE_COUNT:,} keys and values once its aliases are expanded. Included "
                f"files count too, as does every {CHARACTERS_PER_VALUE} characters of text. Use fewer nested aliases."
            )

    def _expand_variable(self, name: str, node: yaml.Node) -> str:
        try:
            value = get_environment_variable(name)
        except ConfigError as error:
            self._add_error(node, str(error))
            value = UNREADABLE_PLACEHOLDER
        self._add_text_to_budget(value)
        return value

    def _add_error(self, node: yaml.Node, message: str) -> None:
        self.errors.append(f"{self.path}:{node.start_mark.line + 1}: {message}")
