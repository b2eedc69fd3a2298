"""A llama.cpp preset (INI) file, as a draft of ours."""

import re
import shlex
from pathlib import Path
from typing import Any

from proxy.errors import DealerError
from proxy.llama import flags
from proxy.tools.importers.draft import Draft
from proxy.tools.importers.preset_options import is_unknown_switch_off, option_words

Options = dict[str, list[str]]  # each option's words

# Unlike in configparser's dialect, a comment needs no space before it and nothing continues a line.
_LINE = re.compile(r"\s*(?:\[([^\]]+)\]|([A-Za-z_][\w.-]*)\s*=\s*([^;#]*?))?\s*(?:[;#].*)?")
_SHARED = "*"
_SOURCES = {"--model", "--hf-repo", "--model-url", "--docker-repo"}
_DROPPED = {
    *(flag.spellings[0] for flag in flags.OWNED if flag is not flags.ALIAS),
    *("--stop-timeout", "--models-dir", "--models-max", "--models-preset", "--models-autoload"),
}


def is_preset(path: Path, text: str) -> bool:
    lines = (line for line in text.split("\n") if line.strip()[:1] not in ("", ";", "#"))
    return path.suffix.lower() == ".ini" or bool(_LINE.fullmatch(next(lines, "?")))


def convert_preset(path: Path, text: str) -> Draft:
    draft = Draft("llama.cpp's router", ran_together=lambda a, b: True)
    sections = _sections(path, text, draft)
    shared = sections.pop(_SHARED, {})
    if not sections:
        raise DealerError(f"{path} has no [section] for a model")
    common = {option: words for option, words in shared.items() if _stays_a_flag(option) and words}
    for name, own in sections.items():
        options = shared | own
        # A flag cannot take back a switch, and some flags add up when repeated.
        uses_common = bool(common) and not common.keys() & own.keys()
        lines = ["llama-server", *_source(name, options, draft)]
        if uses_common:
            lines.append("${common}")
            draft.settings["fragments"] = {"common": _lines(common) + "\n"}
        lines.append(_lines(own if uses_common else options))
        command = "\n".join(filter(None, lines)).replace("\n", "\n  ") + "\n"
        draft.models[name] = {"cmd": command, **_settings(name, options)}
    return draft


def _sections(path: Path, text: str, draft: Draft) -> dict[str, Options]:
    sections: dict[str, Options] = {}
    name = None
    for number, line in enumerate(text.split("\n"), 1):
        if not (match := _LINE.fullmatch(line)):
            fix = "expected [name], or key = value with no dashes before the key"
            raise DealerError(f"{path}, line {number}: {fix}")
        heading, key, value = match.groups()
        if heading:
            name = heading.strip()
            if name in sections:
                draft.note(name, "its section appears twice; as in llama.cpp, the last one counts")
            sections[name] = {}
        elif key and key.lower() != "version":
            value = re.sub(r'^"([^"]*)"$', r"\1", value)
            option, words = option_words(key, value)
            if name is None:
                draft.note(key, "stands before any section, so it applies to no model; dropped")
            elif option in _DROPPED:
                draft.note(name, f"{option[2:]} is dropped: the proxy decides that")
            else:
                if is_unknown_switch_off(key, value):
                    draft.note(name, f"{key} = false is dropped; add --no-{key} if there is one")
                sections[name][option] = words
    return sections


def _stays_a_flag(option: str) -> bool:
    return option not in ("--load-on-startup", "--alias", "--sleep-idle-seconds")


def _lines(options: Options) -> str:
    kept = (words for option, words in options.items() if words and _stays_a_flag(option))
    return "\n".join(map(shlex.join, kept))


def _source(name: str, options: Options, draft: Draft) -> list[str]:
    if _SOURCES & options.keys():
        return []
    if "/" in name:
        return [shlex.join(["--hf-repo", name])]
    draft.note(name, "its file came from --models-dir; complete the path after --model")
    return [shlex.join(["--model", f"{name}.gguf"])]


def _settings(name: str, options: Options) -> dict[str, Any]:
    aliases = [alias.strip() for alias in "".join(options.get("--alias", [])[1:]).split(",")]
    idle = "".join(options.get("--sleep-idle-seconds", [])[1:])
    settings = {
        "aliases": [alias for alias in aliases if alias and alias != name],
        "ttl": int(idle) if re.fullmatch(r"[0-9]{1,9}", idle) else 0,
        "preload": bool(options.get("--load-on-startup")),
    }
    return {key: value for key, value in settings.items() if value}
