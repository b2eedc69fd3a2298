"""The shape of a llama-swap file. Keys that are not declared here get reported."""

from collections.abc import Iterator
from typing import Any

import yaml
from pydantic import AliasChoices, BaseModel, ConfigDict, Field
from pydantic.alias_generators import to_camel

from proxy.config.document import NULL, Document
from proxy.errors import KeyPath


class Unquoted(str):
    """Text that stands for a number or a truth value if it ends up in a request."""


class SwapDocument(Document):
    def _keeps_null(self, path: KeyPath) -> bool:
        is_model = len(path) == 2 and path[0] == "models"
        return is_model or bool({"setParams", "setParamsByID"} & set(path[2:-1]))

    def _scalar(self, node: yaml.ScalarNode, path: KeyPath) -> Any:
        if node.tag == NULL:
            return None
        if node.style == ">" and {"cmd", "cmdStop", "macros"} & set(path):
            return self._unfolded(node)
        return node.value if node.style else Unquoted(node.value)


class Part(BaseModel):
    model_config = ConfigDict(extra="allow", alias_generator=to_camel)

    def undeclared(self) -> Iterator[str]:
        """The keys that nothing reads, here and in the parts directly below."""
        yield from self.model_extra or ()
        for name, declared in type(self).model_fields.items():
            if isinstance(part := getattr(self, name), Part):
                yield from (f"{declared.alias}.{key}" for key in part.undeclared())


class Filters(Part):
    strip_params: str = Field("", validation_alias=AliasChoices("stripParams", "strip_params"))
    set_params: dict[Any, Any] = {}
    set_params_by_id: dict[str, dict[Any, Any] | None] = Field({}, alias="setParamsByID")


class Capabilities(Part):
    context: int = 0


class SwapModel(Part):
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


class SwapGroup(Part):
    swap: bool = True
    exclusive: bool = True
    persistent: bool = False
    members: list[str] = []


class SwapMatrix(Part):
    vars: dict[str, str] = {}
    sets: dict[str, str] = {}


class Engines(Part):
    groups: dict[str, SwapGroup] = {}
    matrix: SwapMatrix | None = None


class Router(Part):
    use: str = "group"
    settings: Engines = Engines()


class Routing(Part):
    router: Router = Router()


class Startup(Part):
    preload: list[str] = []


class Hooks(Part):
    on_startup: Startup = Field(Startup(), alias="on_startup")


class Peer(Part):
    proxy: str
    api_key: str = ""
    models: list[str] = []
    filters: Filters = Filters()


class Selector(Part):
    strategy: str = "warm"
    targets: list[str] = []


class SwapSettings(Engines):
    api_keys: list[str] = []
    global_ttl: int = Field(0, alias="globalTTL")
    health_check_timeout: int = 0
    routing: Routing = Routing()
    hooks: Hooks = Hooks()
    peers: dict[str, Peer] = {}
    selectors: dict[str, Selector] = {}


class Unexpanded(BaseModel):
    """What has to be read before macros can be inserted."""

    model_config = ConfigDict(extra="allow")

    macros: dict[str, Any] = {}


class UnexpandedModel(Unexpanded):
    cmd: str = ""
    cmd_stop: str = Field("", alias="cmdStop")


class UnexpandedFile(Unexpanded):
    models: dict[str, UnexpandedModel | None] = {}
