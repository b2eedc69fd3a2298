"""Turns a file into a Config, and a mistake into its key, its line and the likely fix."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import EnvSettingsSource, SettingsError

from proxy.config.document import Document
from proxy.config.schema import Config, ModelSettings
from proxy.config.secrets import Secrets
from proxy.errors import DealerError, KeyPath, SettingError
from proxy.text import some_of

_EXPECTED = {
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
    "list_type": "a list, like [a, b]",
    "string_type": "text",
    "string_pattern_mismatch": "a path, like /health",
    "path_type": "a path",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "int_parsing": "a whole number",
    "int_type": "a whole number",
    "float_parsing": "a duration, like 90s or 10m",
    "float_type": "a duration, like 90s or 10m",
    "byte_size": "a size, like 8GiB",
    "byte_size_unit": "a size, like 8GiB",
}
_LLAMA_SWAP_KEYS = {
    *("macros", "healthCheckTimeout", "startPort", "globalTTL", "logLevel", "apiKeys", "peers"),
    *("hooks", "matrix", "routing", "members", "proxy", "checkEndpoint", "cmdStop", "filters"),
}
_MAX_SHOWN = 20


def read_text(path: Path, if_absent: str = "") -> str:
    """Return a user's text file. Raises DealerError, with `if_absent` as a missing file's fix."""
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        fix = if_absent if isinstance(error, FileNotFoundError) else ""
        raise DealerError(f"cannot read {path}: {error.strerror}{fix and '; '}{fix}") from None
    except UnicodeDecodeError:
        raise DealerError(f"{path} is not UTF-8 text; save it as UTF-8") from None


class ConfigFile:
    """A configuration under its file's name, which reports mistakes by file and line."""

    def __init__(
        self, path: Path, env: Mapping[str, str], document: Document | None = None
    ) -> None:
        self.path = path
        self._document = document or Document(read_text(path, "name the file with --config"), env)

    def parse(self) -> Config:
        with self.locating():
            return read_config(self._document)

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Report the mistakes found inside the block by file and line."""
        try:
            yield
        except SettingError as error:
            raise DealerError(self._located(error.path, str(error))) from None
        except ValidationError as error:
            # A misspelt key also causes "required" errors, so it goes first.
            errors = sorted(error.errors(), key=lambda e: e["type"] != "extra_forbidden")
            lines = [self._located(*explain(details)) for details in errors[:_MAX_SHOWN]]
            if len(errors) > _MAX_SHOWN:
                lines.append(f"and {len(errors) - _MAX_SHOWN} more")
            raise DealerError("\n".join(lines)) from None
        except SettingsError as error:
            raise DealerError(f"a DEALER_ variable is malformed: {error}") from None
        except yaml.YAMLError as error:
            raise DealerError(self._bad_yaml(error)) from None

    def _located(self, path: KeyPath, message: str) -> str:
        if _set_by_variable(path, self._document.env):
            keys = [key for key in path if isinstance(key, str)]
            return f"DEALER_{'__'.join(keys).upper()}: {message}"
        key = ".".join(map(str, path))
        key = Secrets.find(key.split(), {}).mask(key)  # a slip can make HF_TOKEN=abc a key
        return f"{self.path}, line {self._document.line_of(path)}: {key}{key and ': '}{message}"

    def _bad_yaml(self, error: yaml.YAMLError) -> str:
        if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
            cause = str(error).splitlines()[0]
            return f"{self.path}: not valid YAML ({cause}); save it as plain UTF-8 text"
        mark, cause = error.problem_mark, f"{error.context} {error.problem}"
        before = "\n".join(self._document.lines(1, mark.line + 1))
        if "\N{NO-BREAK SPACE}" in before:
            line = before.count("\n", 0, before.index("\N{NO-BREAK SPACE}")) + 1
            fix = f"line {line} has a no-break space, as web pages do; type a plain one"
        elif before.rpartition("\n")[2].startswith("```"):
            fix = "remove the ``` lines"
        elif "quoted" in cause:
            mark = error.context_mark or mark
            fix = "close the quote, or put the text in a block under `|`"
        elif "flow" in cause:
            mark = error.context_mark or mark
            fix = "close the bracket, and inside [...] or {...} put quotes around ${NAME}"
        elif "document" in cause and "single" in cause:
            fix = "remove the second ---"
        elif "alias" in cause:
            fix = "define the anchor first, or quote a value that starts with *"
        else:
            fix = "check the indentation (spaces, not tabs), and put a command under `cmd: |`"
        return f"{self.path}, line {mark.line + 1}: not valid YAML ({error.problem}); {fix}"


def read_config(document: Document) -> Config:
    """Validate a document under its DEALER_* variables. Raises what `locating` reports."""
    data = document.read()
    if not isinstance(data, dict):
        raise SettingError((), "expected keys such as `models:` at the top")
    # BaseSettings would take a key like _env_file as one of its own options.
    for key in data:
        if key.startswith("_") or (key.lower() in Config.model_fields and key != key.lower()):
            raise SettingError((key,), _unknown_key((key,)))
    return Config(**_overlaid(data, _variable_settings(document.env)))


def explain(error: ErrorDetails) -> tuple[KeyPath, str]:
    """Return a validation error's key and message, without the value, which may be a secret."""
    path = tuple(key for key in error["loc"] if key != "[key]")
    if error["type"] == "extra_forbidden":
        return path, _unknown_key(path)
    if error["type"] == "missing":
        return path, "this key is required"
    if error["type"] in ("too_short", "string_too_short"):
        return path, "this must not be empty"
    if path[-1:] == ("preload",) and error["type"].startswith("bool"):
        return path, "expected true, false or always"
    if error["type"] in _EXPECTED:
        return path, f"expected {_EXPECTED[error['type']]}"
    return path, error["msg"].removeprefix("Value error, ").replace("Input should", "it must")


def suggest(name: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: the likeliest one, or the known ones."""
    names = {known_name.lower(): known_name for known_name in known}
    if close := difflib.get_close_matches(name.lower(), names, n=1):
        return f"did you mean {names[close[0]]}?"
    return f"known: {some_of(names.values(), 50)}" if names else "none is defined"


def _variable_settings(env: Mapping[str, str]) -> dict[str, Any]:
    """Return what the DEALER_* variables set, in the shape of the file."""
    source = EnvSettingsSource(Config)
    source.env_vars = {name.lower(): value for name, value in env.items() if value}
    return source()


def _overlaid(below: Any, above: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: _overlaid(below.get(key), value) for key, value in above.items()}


def _set_by_variable(path: KeyPath, env: Mapping[str, str]) -> bool:
    given: Any = _variable_settings(env)
    for key in path:
        if not isinstance(given, dict):
            break
        if key not in given:
            return False
        given = given[key]
    return bool(path)


def _unknown_key(path: KeyPath) -> str:
    if path[-1] in _LLAMA_SWAP_KEYS:
        return "unknown key; it is llama-swap's, and `llama-dealer import` converts such a file"
    section: type[BaseModel] = Config
    steps = iter(path[:-1])
    for key in steps:
        annotation = section.model_fields[str(key)].annotation
        section = next(_sections_in(annotation))
        if annotation not in (section, section | None):
            next(steps)  # a name or an index
    if section is Config and path[-1] in ModelSettings.model_fields:
        return "unknown key here; indent it under a model's name"
    return f"unknown key; {suggest(str(path[-1]), section.model_fields)}"


def _sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections_in(argument)
