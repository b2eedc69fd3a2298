"""Reads a preset file of llama.cpp's router.

A key is any spelling of a flag without its dashes, or the flag's variable. Only the binary's
--help tells which flag that is, and whether it takes a value.
"""

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from proxy.errors import DealerError
from proxy.llama import flags
from proxy.llama.binary import read_help
from proxy.llama.flags import CommandLine, Flag
from proxy.llama.help import Help
from proxy.tools.importers.draft import Draft

# A section: for each flag, by its usual spelling, the words for the command. A switch that is
# turned off and has no negation has none.
_Section = dict[str, list[str]]

# Unlike in configparser's dialect, a comment needs no space before it and nothing continues a line.
_LINE = re.compile(
    r"""
    \s* (?: \[ (?P<heading> [^\]]+ ) \]                                 # [name]
          | (?P<key> [A-Za-z_][\w.-]* ) \s* = \s* (?P<value> [^;#]*? )  # ctx-size = 512
        )? \s* (?: [;#] .* )?
    """,
    re.VERBOSE,
)
_SHARED = "*"
_UNNAMED = "default"  # the router's name for the keys before the first section
_OFF = ("false", "off", "disabled", "0")
_SOURCES = {
    flag.spellings[0] for flag in (flags.MODEL, flags.HF_REPO, flags.MODEL_URL, flags.DOCKER_REPO)
}
_RPC = flags.RPC.spellings[0]
_OWNED = {flag.spellings[0] for flag in flags.OWNED if flag is not flags.ALIAS}
# The router acts on these keys itself, and keeps them from its models.
_FOR_THE_ROUTER = re.compile(r"--(models-.*|mcp-servers-.*|connect.*|stop-timeout|dedup-cache-.*)")
_LOAD_ON_STARTUP = Flag(("--load-on-startup",), takes_value=False)
_BECOME_SETTINGS = tuple(f.spellings[0] for f in (_LOAD_ON_STARTUP, flags.ALIAS, flags.SLEEP_IDLE))
# The switches of build 9222 that --load-mode has replaced.
_MMAP = Flag(("--mmap",), takes_value=False, negations=("--no-mmap",))
_MLOCK = Flag(("--mlock",), takes_value=False)


def is_preset(path: Path, text: str) -> bool:
    lines = (line for line in text.split("\n") if line.strip()[:1] not in ("", ";", "#"))
    return path.suffix.lower() == ".ini" or bool(_LINE.fullmatch(next(lines, "?")))


def convert_preset(path: Path, text: str, program: str, env: Mapping[str, str]) -> Draft:
    """`program` is llama-server or llama. Blocks while it prints its help."""
    server = [program, "serve"] if Path(program).name == "llama" else [program]
    draft = Draft("llama.cpp's router", ran_together=lambda a, b: True)
    help = read_help(CommandLine(server, env))
    sections = _read_sections(path, text, help, draft)
    shared = sections.pop(_SHARED, {})
    if not sections:
        raise DealerError(f"{path} has no [section] for a model")
    has_load_mode = help is None or not help.knows(_MLOCK)
    common = _flag_lines(shared, has_load_mode)
    for name, own in sections.items():
        whole = shared | own
        lines = [shlex.join(server), *_missing_source(name, whole, draft)]
        # The fragment is of use only if the model adds to it: a flag cannot take back a switch,
        # and some flags add up when they are repeated.
        own_lines, all_lines = _flag_lines(own, has_load_mode), _flag_lines(whole, has_load_mode)
        if common and sorted(common + own_lines) == sorted(all_lines) and _RPC not in own:
            draft.settings["fragments"] = {"common": "\n".join(common) + "\n"}
            lines += ["${common}", *own_lines]
        else:
            lines += all_lines
        draft.models[name] = {"cmd": "\n  ".join(lines) + "\n", **_settings(name, whole)}
    return draft


def _read_sections(path: Path, text: str, help: Help | None, draft: Draft) -> dict[str, _Section]:
    unnamed: _Section = {}
    sections: dict[str, _Section] = {}
    name, section = _UNNAMED, unnamed
    for number, line in enumerate(text.split("\n"), 1):
        if not (match := _LINE.fullmatch(line)):
            fix = "expected [name], or key = value with no dashes before the key"
            raise DealerError(f"{path}, line {number}: {fix}")
        if match["heading"]:
            name = match["heading"].strip()
            if name in sections:
                draft.note(name, "its section appears twice; as in llama.cpp, the last one counts")
            section = sections[name] = {}
        elif (key := match["key"]) and key.lower() != "version":
            value = re.sub(r'^"([^"]*)"$', r"\1", match["value"])
            if option := _option(name, key, value, help, draft):
                section[option[0]] = option[1]
    if _SOURCES & unnamed.keys():
        sections.setdefault(_UNNAMED, unnamed)
    else:
        for flag in unnamed:
            draft.note(flag[2:], "stands before any section, so it applies to no model; dropped")
    return sections


def _option(
    section: str, key: str, value: str, help: Help | None, draft: Draft
) -> tuple[str, list[str]] | None:
    """Return the flag that a line sets, and its words. None, with a note, if it is dropped."""
    flag = find_flag(key, help)
    usual = flag.spellings[0] if flag else _written(key)
    if usual in _OWNED or _FOR_THE_ROUTER.fullmatch(usual):
        draft.note(section, f"{usual[2:]} is dropped: the proxy decides that")
        return None
    if flag is None and help:
        draft.note(section, f"{key} is dropped: llama-server does not know it")
        return None
    if flag is None:
        draft.note(
            key,
            "no llama-server answered, so their flags are guessed; "
            "name yours with --llama-server, and import again",
        )
        flag = Flag((usual,), takes_value=value.lower() not in ("true", "false"))
        if value.lower() == "false":
            opposite = f"--{usual[5:]}" if usual.startswith("--no-") else f"--no-{usual[2:]}"
            flag = replace(flag, negations=(opposite,))
    return usual, flag_words(flag, key, value)


def find_flag(key: str, help: Help | None) -> Flag | None:
    """Return the flag behind a key: from the binary if it answered, else among those we know."""
    written = _written(key)
    # A switch's variable also exists as LLAMA_ARG_NO_NAME.
    names = (key, written.lstrip("-"), key.replace("LLAMA_ARG_NO_", "LLAMA_ARG_"))
    if help and (entry := next(filter(None, map(help.find, names)), None)):
        return entry.flag
    spelt = {f"-{key}", f"--{key}", written}
    for flag in (_LOAD_ON_STARTUP, _MMAP, _MLOCK, flags.DIRECT_IO, *(() if help else flags.KNOWN)):
        if key == flag.variable or spelt.intersection(flag.spellings + flag.negations):
            return flag
    return None


def flag_words(flag: Flag, key: str, value: str) -> list[str]:
    if flag.takes_value:
        return [flag.spellings[0], value]
    is_negated = not {f"-{key}", _written(key)}.isdisjoint(flag.negations)
    is_on = (value.lower() not in _OFF) != is_negated
    return list((flag.spellings if is_on else flag.negations)[:1])


def _written(key: str) -> str:
    """Return the likeliest flag for a key: -ctk for ctk, and --top-k for LLAMA_ARG_TOP_K."""
    if len(key) <= 3:  # only short flags tell -c from -C
        return f"-{key}"
    return "--" + key.removeprefix("LLAMA_ARG_").lower().replace("_", "-")


def _flag_lines(section: _Section, has_load_mode: bool) -> list[str]:
    options = {flag: words for flag, words in section.items() if flag not in _BECOME_SETTINGS}
    if has_load_mode:
        replaced = (f.spellings[0] for f in (_MMAP, _MLOCK, flags.DIRECT_IO))
        if mode := _load_mode({word for flag in replaced for word in options.pop(flag, ())}):
            options.setdefault("--load-mode", ["--load-mode", mode])
    # llama-server knows the card RPC0 only once it has read --rpc.
    return [shlex.join(words) for words in (options.pop(_RPC, []), *options.values()) if words]


def _load_mode(switches: set[str]) -> str | None:
    if "--direct-io" in switches:
        return "dio"
    if "--no-mmap" in switches:
        return "mlock" if "--mlock" in switches else "none"
    return "mmap+mlock" if "--mlock" in switches else None


def _missing_source(name: str, section: _Section, draft: Draft) -> list[str]:
    """Return the line that names the model's file, where the router took that from elsewhere."""
    if _SOURCES & section.keys():
        return []
    if "/" in name:
        return [shlex.join(["--hf-repo", name])]
    draft.note(name, "its file came from --models-dir; complete the path after --model")
    return [shlex.join(["--model", f"{name}.gguf"])]


def _settings(name: str, section: _Section) -> dict[str, Any]:
    preload, alias, idle = (section.get(flag, []) for flag in _BECOME_SETTINGS)
    aliases = [part.strip() for part in "".join(alias[1:]).split(",")]
    if ":" in name:  # the router lists org/repo:UD-q4_k_xl as org/repo:Q4_K_XL
        repository, _, tag = name.rpartition(":")
        aliases.append(f"{repository}:{re.split('[-.]', tag)[-1].upper()}")
    settings = {
        "aliases": [alias for alias in dict.fromkeys(aliases) if alias and alias != name],
        "ttl": int(idle[1]) if re.fullmatch(r"[0-9]{1,9}", "".join(idle[1:])) else 0,
        "preload": bool(preload),
    }
    return {key: value for key, value in settings.items() if value}
