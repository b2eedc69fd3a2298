"""The shape of a llama-swap file, and which of its models llama-swap runs at the same time.

A key that is not declared here is reported as dropped.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from itertools import product
from typing import Any

import yaml
from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from proxy.config.document import NULL, Document
from proxy.errors import KeyPath

_MATRIX_TOKEN = re.compile(r"\+?[\w.-]+|\S")


class Unquoted(str):
    """Text that stands for a number or a truth value if it ends up in a request."""


class SwapDocument(Document):
    """Reads llama-swap's YAML. It expands no variable, and keeps a null in request parameters."""

    def _keeps_null(self, path: KeyPath) -> bool:
        is_model = len(path) == 2 and path[0] == "models"
        return is_model or bool({"setParams", "setParamsByID"} & set(path[2:-1]))

    def _scalar(self, node: yaml.ScalarNode, path: KeyPath) -> Any:
        if node.tag == NULL:
            return None
        if node.style == ">" and {"cmd", "cmdStop", "macros"} & set(path):
            return self._unfolded(node)
        return node.value if node.style else Unquoted(node.value)


class Section(BaseModel):
    """A mapping in the file. Its keys are in camelCase."""

    model_config = ConfigDict(extra="allow", alias_generator=to_camel)

    def undeclared(self) -> Iterator[str]:
        """Yield the keys that nothing reads, here and in the sections below."""
        yield from self.model_extra or ()
        for name, declared in type(self).model_fields.items():
            if isinstance(part := getattr(self, name), Section):
                yield from (f"{declared.alias}.{key}" for key in part.undeclared())


class Filters(Section):
    """Changes to the requests of one model."""

    strip_params: str = Field("", validation_alias=AliasChoices("stripParams", "strip_params"))
    set_params: dict[Any, Any] = {}
    set_params_by_id: dict[str, dict[Any, Any] | None] = Field({}, alias="setParamsByID")


class Capabilities(Section):
    """What a model is listed as able to do."""

    context: int = 0


class SwapModel(Section):
    """One model, with its macros inserted. Its commands are in UnexpandedModel."""

    proxy: str = "http://localhost:${PORT}"
    aliases: list[str] = []
    env: list[str] = []
    check_endpoint: str = "/health"
    ttl: int = -1
    unlisted: bool = False
    use_model_name: str = ""
    name: str = ""
    description: str = ""
    filters: Filters = Filters()
    capabilities: Capabilities = Capabilities()


class SwapGroup(Section):
    """Models that replace each other or, without `swap`, run together."""

    swap: bool = True
    exclusive: bool = True
    persistent: bool = False
    members: list[str] = []


class SwapMatrix(Section):
    """Sets of models that run together, written like `(a | b) & c`."""

    vars: dict[str, str] = {}
    sets: dict[str, str] = {}


class Swapping(Section):
    """The two ways to say which models run together. A file uses one of them."""

    groups: dict[str, SwapGroup] = {}
    matrix: SwapMatrix | None = None


class Router(Section):
    """The newer place for groups or a matrix, with the choice between them."""

    use: str = "group"
    settings: Swapping = Swapping()


class Routing(Section):
    """The `routing` key."""

    router: Router = Router()


class Startup(Section):
    """What happens when llama-swap starts."""

    preload: list[str] = []


class Hooks(Section):
    """The `hooks` key."""

    on_startup: Startup = Field(Startup(), alias="on_startup")


class Peer(Section):
    """Another server, and the models that it offers."""

    proxy: str
    api_key: str = ""
    models: list[str] = []
    filters: Filters = Filters()


class Selector(Section):
    """A name that stands for several models."""

    strategy: str = "warm"
    targets: list[str] = []


class SwapSettings(Swapping):
    """The top level of the file, without its models and macros."""

    api_keys: list[str] = []
    global_ttl: int = Field(0, alias="globalTTL")
    health_check_timeout: int = 0
    routing: Routing = Routing()
    hooks: Hooks = Hooks()
    peers: dict[str, Peer] = {}
    selectors: dict[str, Selector] = {}

    def swapping(self) -> Swapping:
        """Return the groups or the matrix that are in force."""
        router = self.routing.router
        if self.groups or self.matrix:
            return self
        if router.use == "matrix":
            return Swapping(matrix=router.settings.matrix)
        return Swapping(groups=router.settings.groups)


class Unexpanded(BaseModel):
    """What has to be read before macros can be inserted."""

    model_config = ConfigDict(extra="allow")

    macros: dict[str, Any] = {}


class UnexpandedModel(Unexpanded):
    """A model's commands. Macros in them may stay references, so they are kept as written."""

    cmd: str = ""
    cmd_stop: str = Field("", alias="cmdStop")


class UnexpandedFile(Unexpanded):
    """The whole file, before its macros are inserted."""

    models: dict[str, UnexpandedModel | None] = {}


def together_by_groups(groups: Mapping[str, SwapGroup]) -> Callable[[str, str], bool]:
    """Return a test of whether two models can be loaded at once, in either order of loading."""
    rest = SwapGroup()  # of the models that are in no group
    group_of = {member: group for group in groups.values() for member in group.members}

    def together(first: str, second: str) -> bool:
        a, b = group_of.get(first, rest), group_of.get(second, rest)
        if a is b:
            return not a.swap
        return not a.exclusive or b.persistent or not b.exclusive or a.persistent

    return together


def together_by_matrix(matrix: SwapMatrix) -> Callable[[str, str], bool]:
    """Return a test of whether two models can be loaded at once. Raises ValueError."""
    parser = _MatrixParser(matrix)
    for name in matrix.sets:
        parser.members(name)
    return lambda a, b: (a, b) in parser.pairs or (b, a) in parser.pairs


class _MatrixParser:
    """Collects the pairs of models that run together: those on either side of an &.

    Each parsing method pops its tokens off a reversed list, and returns the models that they name.
    """

    def __init__(self, matrix: SwapMatrix) -> None:
        self.pairs: set[tuple[str, str]] = set()
        self._matrix = matrix
        self._members: dict[str, set[str] | None] = {}  # None while a set is being parsed

    def members(self, name: str, depth: int = 0) -> set[str]:
        if name not in self._matrix.sets:
            raise ValueError(f"there is no set {name}")
        if name not in self._members:
            self._members[name] = None
            tokens = _MATRIX_TOKEN.findall(self._matrix.sets[name])[::-1]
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
    is_next = tokens[-1:] == [wanted]
    if is_next:
        tokens.pop()
    return is_next
