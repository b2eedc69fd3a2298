"""Every key of the configuration. The docstrings become the JSON Schema's descriptions."""

import re
from pathlib import Path
from typing import Annotated, Any, Final, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, PydanticBaseSettingsSource, SettingsConfigDict
from yarl import URL

from proxy.config.shell import PORT
from proxy.config.values import Address, items, origin, seconds
from proxy.records import Priority

MIB = 1 << 20
GIB = 1 << 30
# The proxy has routed and framed a request by these before parameters apply.
FIXED_FIELDS = ("model", "stream")
AUTO: Final = "auto"

_TEXT_OR_NUMBER = WithJsonSchema({"type": ["string", "number"]})


def _plausible_size(size: int) -> int:
    if size < 1024:
        raise ValueError(f"{int(size)} would be bytes; add a unit, as in {int(size)}GiB")
    return size


def _name(name: str) -> str:
    # llama-server splits --alias at commas.
    if not name or name != name.strip() or "," in name or not name.isprintable():
        raise ValueError("a name must be printable, without commas or surrounding spaces")
    if name.startswith("-"):
        raise ValueError("a name must not start with -; if this is a flag, put it under `cmd: |`")
    return name


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[^\s=\0]+", name):
        raise ValueError("this is not a variable's name; write NAME: value")
    return name


def _address(text: str) -> str:
    Address.parse(text)
    return text


def _priority(value: Any) -> Priority:
    if isinstance(value, Priority):
        return value
    if str(value).upper() not in Priority.__members__:
        raise ValueError("write low, normal or high")
    return Priority[value.upper()]


def _word_or(word: str, kind: Any) -> PlainValidator:
    """Accept one word, or a value of `kind`. A union would report an error for each branch."""
    adapter = TypeAdapter(kind)
    return PlainValidator(lambda value: word if value == word else adapter.validate_python(value))


def _size_or_off(value: Any) -> int:
    is_off = str(value).lower() in ("0", "off", "false", "no")
    return 0 if is_off else int(TypeAdapter(Size).validate_python(value))


# A list may also be written as one item, or as items with commas between them.
Listed = BeforeValidator(items)
Duration = Annotated[
    float, Field(ge=0, allow_inf_nan=False), BeforeValidator(seconds), _TEXT_OR_NUMBER
]
Deadline = Annotated[Duration, Field(gt=0)]
Size = Annotated[ByteSize, AfterValidator(_plausible_size), _TEXT_OR_NUMBER]
Name = Annotated[str, AfterValidator(_name)]
VariableName = Annotated[str, AfterValidator(_variable_name)]
Listen = Annotated[str, AfterValidator(_address), _TEXT_OR_NUMBER]
Scalar = Annotated[str, WithJsonSchema({"type": ["string", "number", "boolean", "null"]})]
TextList = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    NoDecode,
    Listed,
    WithJsonSchema({"type": ["array", "string"], "items": {"type": ["string", "number"]}}),
]
SizeOrAuto = Annotated[int | Literal["auto"], _word_or(AUTO, Size), _TEXT_OR_NUMBER]
SizeOrOff = Annotated[
    int, PlainValidator(_size_or_off), WithJsonSchema({"type": ["string", "number", "boolean"]})
]
Preload = Annotated[
    bool | Literal["always"],
    _word_or("always", bool),
    WithJsonSchema({"type": ["boolean", "string"], "examples": [True, "always"]}),
]
NamedPriority = Annotated[
    Priority,
    PlainValidator(_priority),
    PlainSerializer(lambda priority: priority.name.lower()),
    WithJsonSchema({"enum": [priority.name.lower() for priority in Priority]}),
]


class Section(BaseModel):
    """A mapping in the file. It refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class Group(Section):
    """A set of cards that a model can run on."""

    cards: Annotated[TextList, Field(min_length=1)]
    """Names from `llama-server --list-devices`, CPU0, CPU1..., an RPC host:port, or `all`."""
    split: Literal["none", "layer", "row", "tensor"] | None = None
    """The --split-mode, if not the command's own. Today's llama.cpp refuses row on most cards."""

    @model_validator(mode="before")
    @classmethod
    def _has_keys(cls, value: Any) -> Any:
        if isinstance(value, str | list):
            raise ValueError("put the cards under `cards:`, as in {cards: [ROCm0, ROCm1]}")
        return value

    @field_validator("cards")
    @classmethod
    def _distinct(cls, cards: list[str]) -> list[str]:
        if len({card.lower() for card in cards}) < len(cards):
            raise ValueError("a card is named twice")
        for card in cards:
            if re.fullmatch(r"(?i)rpc\d+", card):
                raise ValueError(f"{card} depends on order; name the RPC server as host:port")
            if card.lower() == "none":
                raise ValueError("none is no card; give the model `groups: []`")
            if not re.fullmatch(r"[A-Za-z][\w-]*|[^\s,/]+:\d+(?:/\d+)?", card):
                raise ValueError(f"{card!r} is not a card; write names like [ROCm0, ROCm1]")
        return cards


class GroupChoice(Section):
    """One of the groups that a model may run on."""

    group: str
    """The name of a group."""
    args: str = ""
    """Flags appended to the command when it runs on this group."""

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, value: Any) -> Any:
        return {"group": value} if isinstance(value, str) else value


class PrefillSettings(Section):
    """Other cards that read long prompts for a model, and hand the result over."""

    groups: Annotated[list[GroupChoice], Listed, Field(min_length=1)]
    """Where prompts may be prefilled, best first."""
    args: str = ""
    """Flags appended to the command when it runs there."""
    min_tokens: int = Field(4096, ge=1)
    """A request with fewer uncached tokens is prefilled where it is answered."""


class Parameters(Section):
    """What a model's name, or one of its aliases, changes in a request."""

    defaults: dict[str, Any] = {}
    """Request fields to set where the client left them out."""
    overrides: dict[str, Any] = {}
    """Request fields to set whatever the client sent."""
    remove: TextList = []
    """Request fields to drop; a.b names a nested one."""
    priority: NamedPriority | None = None
    """The rank of its requests in the queue, unless they state their own."""

    @property
    def changes_body(self) -> bool:
        return bool(self.defaults or self.overrides or self.remove)

    @field_validator("defaults", "overrides", "remove")
    @classmethod
    def _not_fixed(cls, fields: Any) -> Any:
        for field in fields:
            if (name := field.partition(".")[0]) in FIXED_FIELDS:
                fix = "`served_name` renames" if name == "model" else "the client chooses that"
                raise ValueError(f"`{name}` cannot be changed here ({fix}); take it out")
        return fields


class ModelSettings(Parameters):
    """One model: how to start or reach its server, and when to keep it."""

    cmd: str | None = None
    """The command that starts the server."""
    url: str | None = None
    """The root of a running server. With a cmd and `engine: other`: where that one listens."""
    engine: Literal["llama", "other"] = "llama"
    """With `other`, the command runs as written and listens on ${PORT}."""
    groups: Annotated[list[GroupChoice], Listed] | None = None
    """Where it may run, best first, or auto. Left out, its cards are read from its command."""
    prefill: PrefillSettings | None = None
    env: dict[VariableName, Scalar] = {}
    """Environment variables for the command."""
    aliases: dict[Name, Parameters] = {}
    """Further names, in which * matches anything: a list, or a mapping to request parameters."""
    ttl: Duration = 0
    """Unload this long after the last reply; 0 means never."""
    preload: Preload = False
    """Load at start. With `always`, also whenever its cards fall free."""
    pinned: bool = False
    """Once loaded, never evict; requests that need its cards are refused."""
    replicas: int = Field(1, ge=1)
    """The most backends to run at once, each on another of its groups."""
    vram: SizeOrAuto | None = None
    """Memory taken on each card, or auto to measure it. Such models share cards while they fit."""
    stop_cmd: str | None = None
    """Run to stop the server, whose process is ${PID}. Its cards are free once both have ended."""
    health: str = Field("/health", pattern="^/")
    """The path that answers 200 once the server is ready."""
    load_timeout: Deadline | None = None
    """By default 10 minutes plus one for each GiB of weights, or an hour if that is unknown."""
    kv_cache: bool = True
    """Carry this model's conversations over swaps."""
    api_key: str | None = Field(None, repr=False)
    """The key that a `url` or `engine: other` server expects."""
    served_name: str | None = None
    """The model name that a `url` or `engine: other` server expects, if not this one."""
    context: int | None = Field(None, gt=0)
    """The context length to list, where it cannot be read from the command."""
    name: str | None = None
    """A display name."""
    description: str | None = None
    """Shown in the model list."""
    unlisted: bool = False
    """Leave out of the model list. It still answers."""

    @property
    def is_llama(self) -> bool:
        """Whether this is a llama-server whose command line the proxy completes."""
        return self.engine == "llama" and self.url is None

    @property
    def is_remote(self) -> bool:
        """Whether someone else runs this server, so that the proxy only forwards to it."""
        return self.cmd is None

    @property
    def stated_vram(self) -> int | None:
        """The bytes on each card, if the file gives a size."""
        return None if self.vram == AUTO else self.vram

    @property
    def asks_auto_groups(self) -> bool:
        """Whether `groups` is just `auto`. A group that the file names auto takes precedence."""
        return [choice.group for choice in self.groups or ()] == [AUTO]

    @model_validator(mode="before")
    @classmethod
    def _has_keys(cls, value: Any) -> Any:
        if isinstance(value, str):
            raise ValueError("put the command on the next line, indented, after `cmd:`")
        if isinstance(value, list):
            raise ValueError("write its keys without the dashes")
        return value

    @field_validator("aliases", mode="before")
    @classmethod
    def _alias_list(cls, value: Any) -> Any:
        if isinstance(value, str):
            value = [name.strip() for name in value.split(",") if name.strip()]
        if isinstance(value, list) and all(isinstance(name, str) for name in value):
            return {name: {} for name in value}
        if isinstance(value, list):
            raise ValueError("write either a list of names, or a mapping without the dashes")
        return value

    @field_validator("env", mode="before")
    @classmethod
    def _assignment_list(cls, value: Any) -> Any:
        if isinstance(value, list) and all(isinstance(v, str) and "=" in v for v in value):
            return dict(item.split("=", 1) for item in value)
        if not isinstance(value, dict):
            raise ValueError("write NAME: value on each line, or a list of NAME=value")
        return value

    @field_validator("url")
    @classmethod
    def _server_root(cls, url: str | None) -> str | None:
        if url is None:
            return None
        try:
            parsed = URL(url.replace(PORT, "1"))
        except ValueError:  # its message may repeat a password
            parsed = URL()
        if parsed.scheme not in ("http", "https") or not parsed.host or re.search(r"[?#\s]", url):
            raise ValueError("write a server's root, like http://192.168.1.5:8080")
        return url.rstrip("/").removesuffix("/v1")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        stated = self.model_fields_set
        if self.cmd is None and self.url is None:
            raise ValueError("give it either a cmd or a url")
        if self.cmd is not None and self.url and self.engine != "other":
            raise ValueError("give it either a cmd or a url; both together need `engine: other`")
        if self.is_remote and PORT in (self.url or ""):
            raise ValueError(f"only a model with a cmd has a {PORT}; write the server's port")
        if self.url and PORT not in self.url and self.replicas > 1:
            raise ValueError(f"replicas cannot share one address; put {PORT} in the url")
        if not self.is_llama and (self.prefill or self.vram == AUTO):
            raise ValueError("prefill and `vram: auto` are only for a llama-server with a cmd")
        if self.is_remote and (keys := stated & {"groups", "env", "vram", "stop_cmd", "replicas"}):
            raise ValueError(f"a url starts and claims nothing; remove {', '.join(sorted(keys))}")
        if self.url and self.api_key and URL(self.url.replace(PORT, "1")).user:
            raise ValueError("give either an api_key or a user in the url, not both")
        if self.is_llama and (keys := stated & {"api_key", "served_name"}):
            raise ValueError(f"{', '.join(sorted(keys))}: only for a url or `engine: other`")
        if self.cmd and self.engine == "other" and self.groups is None:
            raise ValueError("`engine: other` must state its groups; `groups: []` claims no card")
        if self.replicas > max(1, len(self.groups or ())) and not self.asks_auto_groups:
            raise ValueError(f"{self.replicas} replicas need as many groups, one for each")
        if self.pinned and self.ttl:
            raise ValueError("a pinned model is never unloaded; remove ttl or pinned")
        if self.preload == "always" and self.ttl:
            raise ValueError("`preload: always` would load it again after each ttl; remove one")
        return self


class ApiKey(Section):
    """A key that clients may send. A plain text in the list is a key that may do everything."""

    key: str = Field(min_length=1, repr=False)
    """What the client sends."""
    name: str | None = None
    """Who uses it, for the log and the history."""
    role: Literal["admin", "use"] = "admin"
    """With `use`, it may only list models and ask them."""
    priority: NamedPriority = Priority.NORMAL
    """The rank of its requests by default. With `role: use`, also the highest that they get."""

    @model_validator(mode="before")
    @classmethod
    def _bare_key(cls, value: Any) -> Any:
        return {"key": value} if isinstance(value, str) else value

    @field_validator("key")
    @classmethod
    def _sendable(cls, key: str) -> str:
        if not key.isprintable() or key != key.strip():
            raise ValueError("a key has a line break or surrounding spaces; no client can send it")
        return key


class CardSettings(Section):
    """Limits on one card."""

    vram: Size
    """What models may use of its memory, if not all."""


class Folder(Section):
    """A folder tree or Hugging Face cache in which every GGUF model is served."""

    path: Path
    """The folder."""
    cmd: str = "llama-server"
    """The command for each model, without --model."""

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str) else value


class KvSettings(Section):
    """How conversations are kept on disk across swaps."""

    enabled: bool = True
    """Keep conversations and system prompts on disk. Turning it off deletes them."""
    budget: Size = ByteSize(32 * GIB)
    """The most disk that snapshots may take."""
    expiry: Deadline = 7 * 86400
    """Delete a snapshot this long after its last use."""
    min_tokens: int = Field(256, ge=1)
    """Shorter conversations are not saved."""
    folder: Path | None = None
    """By default, kv in the cache folder."""

    @model_validator(mode="before")
    @classmethod
    def _has_keys(cls, value: Any) -> Any:
        if isinstance(value, str):
            raise ValueError("it is on by default; to turn it off, write {enabled: false}")
        return value


class Timeouts(Section):
    """How long the proxy waits for each thing."""

    queue: Deadline = 30 * 60
    """The longest a request waits for its model."""
    turn: Duration = 5 * 60
    """The longest a model in use keeps its cards while another waits."""
    hold_status: Deadline = 240
    """How long the status line is held back before keep-alives begin."""
    hold_status_proxied: Deadline = 50
    """The same, for a request that came through a reverse proxy."""
    keep_alive: Deadline = 15
    """The pause between keep-alives."""
    client: Deadline = 120
    """A client that neither reads nor sends for this long is dropped."""
    stall: Deadline = 5 * 60
    """A backend that is silent this long in mid-reply is restarted."""
    batch: Deadline = 30 * 60
    """A llama-server that finishes no batch of work for this long is restarted."""
    health: Deadline = 60
    """A backend whose health check fails for this long is restarted."""
    stop: Deadline = 8
    """The time between SIGTERM and SIGKILL."""
    drain: Duration = 60
    """How long replies may go on after the proxy gets SIGTERM."""


class Limits(Section):
    """The sizes past which a request is refused."""

    body: Size = ByteSize(128 * MIB)
    """The largest request body."""
    queued_bytes: Size = ByteSize(1 * GIB)
    """The most memory that the bodies of unanswered requests may hold together."""
    queue: int = Field(1000, ge=1)
    """The most requests that may wait at once."""


class Config(BaseSettings):
    """llama-dealer's configuration."""

    model_config = SettingsConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        env_prefix="DEALER_",
        env_nested_delimiter="__",
    )

    listen: Listen = "127.0.0.1:8080"
    """The address to serve on. Beyond loopback it needs api_keys or allow_anonymous."""
    api_keys: Annotated[list[ApiKey], NoDecode, Listed] = Field([], repr=False)
    """Keys that clients send as a Bearer token or in x-api-key."""
    allow_anonymous: bool = False
    """Listen beyond loopback without keys."""
    allowed_origins: TextList = []
    """Web origins that may call the proxy from a browser, like https://chat.example.org."""
    allowed_hosts: TextList = []
    """Further host names under which the proxy is reached."""
    groups: dict[Name, Group] = {}
    """Named sets of cards."""
    cards: dict[Name, CardSettings] = {}
    """Limits on single cards, by name."""
    same_cards: dict[str, str] = {}
    """Cards that two builds of llama.cpp know by different names, like Vulkan0: ROCm0."""
    fragments: dict[str, Scalar] = {}
    """Shared pieces of commands, used as ${name}."""
    folders: Annotated[list[Folder], NoDecode, Listed] = []
    """Folders whose GGUF models are all served, with `groups: auto`."""
    models: dict[Name, ModelSettings] = {}
    """The models, by the name that clients ask for."""
    default_model: Name | None = None
    """The model, alias or pool that answers a request that names none."""
    pools: dict[Name, Annotated[TextList, Field(min_length=1)]] = {}
    """Names that stand for several models and prefer one that is loaded."""
    capture: SizeOrOff = 0
    """Keep this much of recent request bodies in memory, to explain cache misses. 0 is off."""
    kv_cache: KvSettings = KvSettings()
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()

    @field_validator("models")
    @classmethod
    def _some_model(cls, models: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if not models and info.data.get("folders") == []:
            raise ValueError(
                "this key is required, with at least one model, unless `folders` is set"
            )
        return models

    @field_validator("api_keys")
    @classmethod
    def _one_meaning_each(cls, keys: list[ApiKey]) -> list[ApiKey]:
        if len({entry.key for entry in keys}) < len(set(keys)):
            raise ValueError("two entries have the same key; give each its own")
        return keys

    @field_validator("allowed_origins")
    @classmethod
    def _origins(cls, origins: list[str]) -> list[str]:
        return [origin(text) for text in origins]

    @field_validator("allowed_hosts")
    @classmethod
    def _hosts(cls, hosts: list[str]) -> list[str]:
        if any(re.search(r"[/\s]", host) for host in hosts):
            raise ValueError("write bare host names, like llm.example.org")
        return hosts

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Take nothing from os.environ. `load.read_config` adds the variables that it is given."""
        return (init_settings,)
