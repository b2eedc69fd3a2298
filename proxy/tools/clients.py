"""Writes the set-up that points a client at the proxy: OpenCode, Claude Code, Codex, Open WebUI.

Each set-up has the real context length, timeouts that outlast a swap, and background tasks that
cause no swap. It refers to the variable DEALER_API_KEY, and never holds a key.
"""

import asyncio
import json
import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from proxy.catalog.metadata import LoadReports, Metadata, MetadataCache, offered_names
from proxy.catalog.models import Catalog
from proxy.catalog.specs import card_sizes_of, specs_of
from proxy.config.load import suggest
from proxy.config.values import Address
from proxy.errors import DealerError
from proxy.llama.settings import slots
from proxy.paths import state_folder
from proxy.records import Priority
from proxy.scheduler.specs import can_coexist
from proxy.text import some_of
from proxy.tools.proxy_client import root_url

_PROVIDER = "llama-dealer"
_KEY_VARIABLE = "DEALER_API_KEY"
_MOST_OUTPUT_TOKENS = 32000  # the clients ask for no more by themselves
_LEAST_USEFUL_CONTEXT = 16384
_OPENCODE_PROMPT_TOKENS = 7400
_OPENCODE_DEFAULT_TIMEOUT = 300
# Allowed on top of the queue's timeout. It can be generous, since the proxy ends a hung request.
_PREFILL_TIMEOUT = 4 * 3600
# OpenCode expands these anywhere in the file's text, so also in a model's name.
_OPENCODE_REFERENCE = re.compile(rf"\{{(?=file:|env:(?!{_KEY_VARIABLE}\}}))")


@dataclass(frozen=True)
class Setup:
    """The text for a client, and notes for the person who installs it."""

    text: str
    notes: list[str]


@dataclass(frozen=True)
class _Offer:
    """What the proxy offers to a client."""

    catalog: Catalog
    url: str  # without /v1
    chat_models: Mapping[str, Metadata]
    model: str  # the one that the client starts with

    @property
    def context(self) -> int | None:
        return self.chat_models[self.model].context

    @property
    def first_token_timeout(self) -> float:
        """For a client that may not count keep-alives as a sign of life."""
        return self.catalog.config.timeouts.queue + _PREFILL_TIMEOUT


def setup_for(client: str, catalog: Catalog, url: str | None, model: str | None = None) -> Setup:
    """Return the set-up for one of CLIENTS. Blocks while it reads GGUF headers."""
    listen = Address.parse(catalog.config.listen)
    if not (url or listen.port):
        raise DealerError(f"listen is {catalog.config.listen}, which names no port; give --url")
    names = offered_names(catalog)
    if model and model not in names:
        if not catalog.find(model):
            raise DealerError(f"unknown model {model}; {suggest(model, catalog.names)}")
        names.append(model)
    metadata = asyncio.run(
        MetadataCache(LoadReports(state_folder(catalog.env))).metadata(catalog, names)
    )
    chat_models = {name: about for name, about in metadata.items() if about.chats}
    if not chat_models:
        raise DealerError("the configuration lists no chat model")
    if model and model not in chat_models:
        raise DealerError(f"{model} embeds or reranks; name a chat model")
    root = root_url(url or listen.url)
    offer = _Offer(catalog, root, chat_models, model or _first_choice(catalog, chat_models))
    setup = CLIENTS[client](offer)
    if catalog.config.api_keys:
        setup.notes.append(f"set {_KEY_VARIABLE} to one of the api_keys where the client runs")
    return setup


def _first_choice(catalog: Catalog, chat_models: Mapping[str, Metadata]) -> str:
    """Prefer a model that an agent's prompt fits in, then default_model, then one kept loaded."""

    def drawbacks(name: str) -> tuple[bool, ...]:
        is_small = (chat_models[name].context or 0) < _LEAST_USEFUL_CONTEXT
        return is_small, name != catalog.config.default_model, not _is_kept_loaded(catalog, name)

    return min(chat_models, key=drawbacks)


def _is_kept_loaded(catalog: Catalog, name: str) -> bool:
    settings = catalog.resolve(name)[0].model.settings
    return bool(settings.preload or settings.pinned)


def _opencode(offer: _Offer) -> Setup:
    """An opencode.json. It lists every model, since OpenCode never asks a server for them."""
    config = offer.catalog.config

    def outlasting(silence: float) -> int:
        return _milliseconds(max(_OPENCODE_DEFAULT_TIMEOUT, silence + 60))

    # However long a request waits, the proxy is never silent for longer than these two.
    options = {
        "baseURL": f"{offer.url}/v1",
        **({"apiKey": f"{{env:{_KEY_VARIABLE}}}"} if config.api_keys else {}),
        "headerTimeout": outlasting(config.timeouts.hold_status),
        "chunkTimeout": outlasting(max(config.timeouts.hold_status, config.timeouts.keep_alive)),
    }
    document = {
        "$schema": "https://opencode.ai/config.json",
        # Left to itself, OpenCode may begin with a hosted model.
        "model": f"{_PROVIDER}/{offer.model}",
        # A title request can go to another model, or take the slot that the conversation needs.
        "agent": {"title": {"disable": True}},
        "provider": {
            _PROVIDER: {
                "npm": "@ai-sdk/openai-compatible",
                "name": _PROVIDER,
                "options": options,
                "models": {name: _opencode_model(offer, name) for name in offer.chat_models},
            }
        },
    }
    text = _OPENCODE_REFERENCE.sub(r"\\u007b", json.dumps(document, indent=2)) + "\n"
    return Setup(text, _context_notes(offer, offer.chat_models, "OpenCode"))


def _opencode_model(offer: _Offer, name: str) -> dict[str, Any]:
    model, metadata = offer.catalog.models.get(name), offer.chat_models[name]
    entry: dict[str, Any] = {
        "name": (model and model.settings.name) or name,
        "attachment": len(metadata.inputs) > 1,
        "modalities": {"input": metadata.inputs, "output": ["text"]},
    }
    if metadata.context:
        entry["limit"] = {"context": metadata.context, "output": _output_limit(metadata.context)}
    return entry


def _claude(offer: _Offer) -> Setup:
    """Shell variables for Claude Code."""
    timeout = _milliseconds(offer.first_token_timeout)
    notes = _context_notes(offer, [offer.model], "Claude Code")
    background = _low_priority_alias(offer)
    variables: dict[str, object] = {
        "ANTHROPIC_BASE_URL": offer.url,
        # Each of Claude Code's roles gets the one model, since any other could cause a swap.
        "ANTHROPIC_MODEL": offer.model,
        "ANTHROPIC_DEFAULT_FABLE_MODEL": offer.model,
        "ANTHROPIC_DEFAULT_OPUS_MODEL": offer.model,
        "ANTHROPIC_DEFAULT_SONNET_MODEL": offer.model,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": background or offer.model,
        "CLAUDE_CODE_SUBAGENT_MODEL": offer.model,
        "API_TIMEOUT_MS": timeout,
        "CLAUDE_STREAM_FIRST_BYTE_TIMEOUT_MS": timeout,
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": timeout,
        # That line opens the system prompt and changes, so no cached prompt would match.
        "CLAUDE_CODE_ATTRIBUTION_HEADER": 0,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": 1,
    }
    if not background:
        # Claude Code sends the same headers with every request, so only a name can mark a task.
        variables["CLAUDE_CODE_DISABLE_TERMINAL_TITLE"] = 1
        notes.append(
            f"{offer.model}: to run Claude Code's background tasks at low priority, give it "
            "`aliases: {background: {priority: low}}` and run this again"
        )
    if offer.context:
        variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] = offer.context
        variables["CLAUDE_CODE_MAX_OUTPUT_TOKENS"] = _output_limit(offer.context)
    # A key for Anthropic's own service must not be sent to the proxy.
    text = "unset ANTHROPIC_API_KEY\n" + _exports(offer, "ANTHROPIC_AUTH_TOKEN", variables)
    return Setup(text, notes)


def _low_priority_alias(offer: _Offer) -> str | None:
    """Return a name that leads to the same models as the offered one, at low priority."""
    catalog = offer.catalog
    wanted = [(target.model.name, Priority.LOW) for target in catalog.resolve(offer.model)]
    for name in catalog.listed_names():
        if [(target.model.name, target.priority) for target in catalog.resolve(name)] == wanted:
            return name
    return None


def _codex(offer: _Offer) -> Setup:
    """A config.toml for Codex."""
    top: dict[str, object] = {"model": offer.model, "model_provider": _PROVIDER}
    if offer.context:
        top["model_context_window"] = offer.context
        top["model_auto_compact_token_limit"] = offer.context - _output_limit(offer.context)
    provider: dict[str, object] = {
        "name": _PROVIDER,
        "base_url": f"{offer.url}/v1",
        "wire_api": "responses",
        "stream_idle_timeout_ms": _milliseconds(offer.first_token_timeout),
    }
    if offer.catalog.config.api_keys:
        provider["env_key"] = _KEY_VARIABLE

    def toml(table: Mapping[str, object]) -> str:
        # TOML writes strings and whole numbers as JSON does.
        return "".join(f"{k} = {json.dumps(v, ensure_ascii=False)}\n" for k, v in table.items())

    text = f"{toml(top)}\n[model_providers.{_PROVIDER}]\n{toml(provider)}"
    return Setup(text, _context_notes(offer, [offer.model], "Codex"))


def _open_webui(offer: _Offer) -> Setup:
    """Shell variables for Open WebUI, which asks the proxy for its models by itself."""
    # {{TASK}} is empty for a chat's own request. The proxy gives any other a low priority.
    connection = {"enable": True, "provider": "llama.cpp", "headers": {"X-Dealer-Task": "{{TASK}}"}}
    variables = {
        "OPENAI_API_BASE_URL": f"{offer.url}/v1",
        "OPENAI_API_CONFIGS": json.dumps({"0": connection}),
        "DEFAULT_MODELS": offer.model,
        "TASK_MODEL_EXTERNAL": _model_that_never_swaps(offer) or "",  # empty: the chat's own
        "AIOHTTP_CLIENT_TIMEOUT": "",  # empty: no limit
        "AIOHTTP_CLIENT_STREAM_IDLE_TIMEOUT": "",
    }
    if offer.context:
        threshold = offer.context - _output_limit(offer.context)
        variables["CONTEXT_COMPACTION_TOKEN_THRESHOLD"] = str(threshold)
    notes = [
        "Open WebUI reads its connection from these at its first start only; "
        "if it has run before, enter the same values in its admin settings"
    ]
    # Open WebUI 0.12 asks for a new chat's title first, so no priority can put the answer ahead.
    if not variables["TASK_MODEL_EXTERNAL"] and (names := _with_one_slot(offer)):
        variables["ENABLE_TITLE_GENERATION"] = "false"
        notes.append(
            f"{some_of(names)}: a title would take the only slot ahead of the answer, so titles "
            "are off; to have them, raise --parallel, or preload a small model on a card of its own"
        )
    return Setup(_exports(offer, "OPENAI_API_KEY", variables), notes)


def _with_one_slot(offer: _Offer) -> list[str]:
    """Return the chat models that generate one reply at a time."""
    return [
        name
        for name, model in offer.catalog.models.items()
        if name in offer.chat_models
        and any(d.is_llama and slots(d.command_line()).count == 1 for d in model.deployments)
    ]


def _model_that_never_swaps(offer: _Offer) -> str | None:
    """Return a local chat model that is kept loaded, and can run beside every other model."""
    catalog = offer.catalog
    specs, sizes = specs_of(catalog), card_sizes_of(catalog)
    for name, model in catalog.models.items():
        if name in offer.chat_models and model.settings.cmd and _is_kept_loaded(catalog, name):
            others = (spec for spec in specs.values() if spec.name != name)
            if all(can_coexist(specs[name], other, sizes) for other in others):
                return name
    return None


CLIENTS: Mapping[str, Callable[[_Offer], Setup]] = {
    "opencode": _opencode,
    "claude": _claude,
    "codex": _codex,
    "open-webui": _open_webui,
}


def _exports(offer: _Offer, key_variable: str, variables: Mapping[str, object]) -> str:
    """Return lines for a shell. The client insists on a key even where the proxy has none."""
    has_keys = bool(offer.catalog.config.api_keys)
    key = f'"${{{_KEY_VARIABLE}:?set it to one of the api_keys}}"' if has_keys else "none"
    # The key comes last. Some shells stop at a missing one, and a client without the other
    # variables would send its prompts to its maker's service.
    quoted = {k: shlex.quote(str(v)) for k, v in variables.items()} | {key_variable: key}
    return "".join(f"export {name}={value}\n" for name, value in quoted.items())


def _output_limit(context: int) -> int:
    """The part of the context that is kept for a reply. A client compacts when the rest is full."""
    return min(_MOST_OUTPUT_TOKENS, context // 4)


def _milliseconds(seconds: float) -> int:
    longest_timer = 2**31 - 1  # JavaScript fires a longer one at once
    return min(longest_timer, round(1000 * seconds))


def _context_notes(offer: _Offer, names: Iterable[str], client: str) -> list[str]:
    """One note for each kind of problem with a context limit, naming the models that have it."""
    concerned = defaultdict(list)
    for name in names:
        if problem := _context_problem(offer, name, client):
            concerned[problem].append(name)
    return [f"{', '.join(models)}: {problem}" for problem, models in concerned.items()]


def _context_problem(offer: _Offer, name: str, client: str) -> str | None:
    metadata = offer.chat_models[name]
    fix = "state `context` in the configuration"
    if all(target.model.settings.is_llama for target in offer.catalog.resolve(name)):
        fix = f"load it once and run this again, or {fix}"
    if not metadata.context:
        return f"its context limit is unknown, so {client} cannot compact in time; {fix}"
    if metadata.warning:
        return f"its context limit of {metadata.context} is a guess: {metadata.warning}; {fix}"
    if metadata.context < _LEAST_USEFUL_CONTEXT:
        size = "tight" if metadata.context > _OPENCODE_PROMPT_TOKENS else "too small"
        return (
            f"a context of {metadata.context} is {size} for a coding agent; "
            f"OpenCode's own prompt is about {_OPENCODE_PROMPT_TOKENS} tokens"
        )
    return None
