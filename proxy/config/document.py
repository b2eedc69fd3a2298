"""Reads YAML into plain data, and remembers the line of every key."""

import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import yaml

from proxy.config.shell import expand_text
from proxy.errors import KeyPath, SettingError

_MERGE = "tag:yaml.org,2002:merge"
NULL = "tag:yaml.org,2002:null"
# Under these keys, text is a command: `shell` expands it later, by the rules of quoting.
_COMMAND_KEYS = {"cmd", "stop_cmd", "args"}
# Under these, values go into requests as JSON.
_REQUEST_KEYS = {"defaults", "overrides"}
# Under these, the user chooses the keys, so that a model may be named `cmd`.
_NAMED_BY_USER = {"models", "groups", "aliases", "pools", "env", "fragments", "same_cards", "cards"}
# Anchors can make a small file endless.
_MAX_VALUES = 200_000
_MAX_DEPTH = 64


class Document:
    """The text of a configuration, with the environment that its variables come from.

    Scalars stay text, so that a model named 3.10 or a variable set to `on` is not changed.
    """

    def __init__(self, text: str, env: Mapping[str, str]) -> None:
        self.env = env
        self._text = text
        self._lines: dict[KeyPath, int] = {}
        self._visited = 0

    def read(self, only: Sequence[str] = ()) -> Any:
        """Return the plain data, or `only` some top keys. Raises SettingError or yaml.YAMLError."""
        node = yaml.compose(self._text, yaml.CSafeLoader)
        if only and isinstance(node, yaml.MappingNode):
            node.value = [(key, value) for key, value in node.value if key.value in only]
        return {} if node is None else self._value(node, ())

    def line_of(self, path: KeyPath) -> int:
        """Return the line of the key, or else of its nearest parent."""
        return self._lines.get(path) or (self.line_of(path[:-1]) if path else 1)

    def lines(self, first: int, last: int) -> list[str]:
        return self._text.split("\n")[max(first - 1, 0) : last]

    def _value(self, node: yaml.Node, path: KeyPath) -> Any:
        self._visit(path, len(path))
        if isinstance(node, yaml.MappingNode):
            return dict(self._entries(node, path))
        if isinstance(node, yaml.SequenceNode):
            self._lines.update({(*path, i): _line(item) for i, item in enumerate(node.value)})
            return [self._value(item, (*path, i)) for i, item in enumerate(node.value)]
        assert isinstance(node, yaml.ScalarNode)
        return self._scalar(node, path)

    def _visit(self, path: KeyPath, depth: int) -> None:
        self._visited += 1
        if depth > _MAX_DEPTH or self._visited > _MAX_VALUES:
            raise SettingError(path[:3], "this is too large or nested too deep; check its anchors")

    def _entries(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Iterator[tuple[str, Any]]:
        self._visit(path, depth)
        if not isinstance(node, yaml.MappingNode):
            raise SettingError(path, "<< must name a mapping")
        for key, value in node.value:
            if key.tag == _MERGE:
                for merged in reversed(value.value) if value.id == "sequence" else [value]:
                    yield from self._entries(merged, path, depth + 1)
        if node.flow_style:
            self._check_commas(node, path)
        seen: dict[str, int] = {}
        for key, value in node.value:
            if key.tag == _MERGE:
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise SettingError(path, "a key must be plain text; quote a value that has braces")
            here = (*path, key.value)
            self._lines[here] = _line(key)
            if key.value in seen:
                first = seen[key.value]
                raise SettingError(here, f"duplicate key, first on line {first}; remove one")
            seen[key.value] = _line(key)
            if value.tag != NULL or self._keeps_null(here):
                yield key.value, self._value(value, here)

    def _check_commas(self, node: yaml.MappingNode, path: KeyPath) -> None:
        """Refuse {cards: ROCm0,ROCm1}, in which YAML takes ROCm1 for a key without a value."""
        for (key, value), (following, nothing) in pairwise(node.value):
            if key.id == value.id == "scalar" and value.value and nothing.tag == NULL:
                end = following.end_mark
                rest = "".join(self.lines(end.line + 1, end.line + 1))[end.column :]
                if not rest.lstrip().startswith(":"):
                    self._lines[*path, key.value] = _line(key)
                    message = "inside {...} a comma ends the value; put the whole value in quotes"
                    raise SettingError((*path, key.value), message)

    def _keeps_null(self, path: KeyPath) -> bool:
        """Return whether a key without a value counts here. Elsewhere it is left out."""
        return bool(_REQUEST_KEYS & set(_schema_keys(path[:-1]))) or _schema_keys(path)[-1] is None

    def _scalar(self, node: yaml.ScalarNode, path: KeyPath) -> Any:
        keys = set(_schema_keys(path))
        if keys & _REQUEST_KEYS:
            if node.tag == NULL:
                return None
            return node.value if node.style else json_value(node.value)
        if keys & _COMMAND_KEYS or "fragments" in keys:
            return self._unfolded(node) if node.style == ">" else node.value
        if node.tag == NULL and "env" not in keys and path and isinstance(path[-1], str):
            return {}  # a name with nothing under it
        if keys & {"name", "description"}:
            return node.value
        try:
            return expand_text(node.value, self.env)
        except ValueError as error:
            raise SettingError(path, str(error)) from None

    def _unfolded(self, node: yaml.ScalarNode) -> str:
        """Return a `>` block with its line breaks, if a comment would swallow later flags."""
        if not re.search(r"(?:^|\s)#", node.value):
            return str(node.value)
        assert node.start_mark and node.end_mark
        lines = self.lines(_line(node) + 1, node.end_mark.line + bool(node.end_mark.column))
        return textwrap.dedent("\n".join(lines))


def _line(node: yaml.Node) -> int:
    assert node.start_mark
    return node.start_mark.line + 1


def _schema_keys(path: KeyPath) -> list[str | int | None]:
    """Return the keys along a path, with None for each name that the user chose."""
    keys: list[str | int | None] = []
    for key in path:
        keys.append(None if keys and keys[-1] in _NAMED_BY_USER else key)
    return keys


def json_value(text: str) -> Any:
    """Return what unquoted text means in a request: `off` is text, and 1e-5 is a number."""
    if text.lower() in ("true", "yes", "false", "no"):
        return text.lower() in ("true", "yes")
    if re.fullmatch(r"-?(?:0|[1-9][0-9]{0,18})", text):
        return int(text)
    is_number = re.fullmatch(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?", text)
    return float(text) if is_number else text
