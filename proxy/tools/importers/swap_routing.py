"""Which models llama-swap would run at the same time, by its groups or its matrix."""

import re
from collections.abc import Callable, Mapping
from itertools import product

from proxy.tools.importers.swap_file import SwapGroup, SwapMatrix

_TOKEN = re.compile(r"\+?[\w.-]+|\S")


def by_groups(groups: Mapping[str, SwapGroup]) -> Callable[[str, str], bool]:
    rest = SwapGroup()
    group_of = {member: group for group in groups.values() for member in group.members}

    def together(first: str, second: str) -> bool:
        a, b = group_of.get(first, rest), group_of.get(second, rest)
        if a is b:
            return not a.swap
        return not a.exclusive or b.persistent or not b.exclusive or a.persistent

    return together


def by_matrix(matrix: SwapMatrix) -> Callable[[str, str], bool]:
    """Raises ValueError for a malformed set."""
    sets = _Sets(matrix)
    for name in matrix.sets:
        sets.members(name)
    return lambda a, b: (a, b) in sets.pairs or (b, a) in sets.pairs


class _Sets:
    """Two models can meet exactly if they stand on either side of an &."""

    def __init__(self, matrix: SwapMatrix) -> None:
        self.pairs: set[tuple[str, str]] = set()
        self._matrix = matrix
        self._members: dict[str, set[str] | None] = {}

    def members(self, name: str, depth: int = 0) -> set[str]:
        if name not in self._matrix.sets:
            raise ValueError(f"there is no set {name}")
        if name not in self._members:
            self._members[name] = None
            tokens = _TOKEN.findall(self._matrix.sets[name])[::-1]
            self._members[name] = self._either(tokens, depth)
            if tokens:
                raise ValueError(f"the set {name} has a stray {tokens[-1]}")
        if (members := self._members[name]) is None:
            raise ValueError(f"the set {name} contains itself")
        return members

    def _either(self, tokens: list[str], depth: int) -> set[str]:
        members = self._both(tokens, depth)
        while _take(tokens, "|"):
            members = members | self._both(tokens, depth)
        return members

    def _both(self, tokens: list[str], depth: int) -> set[str]:
        members = self._operand(tokens, depth)
        while _take(tokens, "&"):
            others = self._operand(tokens, depth)
            self.pairs.update(product(members, others))
            members = members | others
        return members

    def _operand(self, tokens: list[str], depth: int) -> set[str]:
        if depth > 100:
            raise ValueError("a set is nested too deep")
        if _take(tokens, "("):
            members = self._either(tokens, depth + 1)
            if not _take(tokens, ")"):
                raise ValueError("a set lacks a closing bracket")
            return members
        if not tokens or not re.search(r"\w", tokens[-1]):
            raise ValueError("a set lacks a model's name next to an operator")
        name = tokens.pop()
        if name.startswith("+"):
            return self.members(name[1:], depth + 1)
        return {self._matrix.vars.get(name, name)}


def _take(tokens: list[str], wanted: str) -> bool:
    return tokens[-1:] == [wanted] and bool(tokens.pop())
