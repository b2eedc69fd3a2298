"""llama-swap's macros and command syntax, turned into fragments and shell words."""

import re
from collections.abc import Mapping
from typing import Any

from proxy.config.shell import OPERATOR

_MACRO = re.compile(r"\$\{([\w-]+)\}")
VARIABLE = re.compile(r"\$\{env\.(\w+)\}")
_LEFT_FOR_LAUNCH = ("PORT", "PID")
_COMMENT = r"(?P<comment>(?m:^[ \t]*#.*))"
_QUOTED = r"""(?P<single>'[^']*')|(?P<double>"(?:\\[\s\S]|[^"\\])*")"""
# Comments, quotes and escapes are matched too, so that a macro inside them is told apart.
_MACRO_IN_CONTEXT = re.compile(rf"{_COMMENT}|{_QUOTED}|\\.|\$\{{(?P<name>[\w-]+)\}}")
# Outside quotes: $x, a backtick, #x, an operator such as && or >, and ~/.
_SPECIAL = re.compile(
    rf"{_COMMENT}|{_QUOTED}|\\.|\$\{{[\w.-]+\}}|(?P<bare>\$(?=[\w({{])|`|(?<!\S)#(?=\S))"
    rf"|(?<!\S)(?P<operator>{OPERATOR.pattern})(?!\S)|(?<!\S)(?P<home>~)(?=/)"
)
_REFERENCE = re.compile(r"\$\{(?:env\.\w+|PORT)\}")
_LONGEST = 1 << 20


class Macros:
    """The macros that are in force for a whole file, or for one model."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values

    def within(self, model: str, own: Mapping[str, str]) -> "Macros":
        return Macros({**self._values, **own, "MODEL_ID": model})

    def expand(self, value: Any, inside: tuple[str, ...] = ()) -> Any:
        """Insert macros throughout a value. Raises ValueError for one that is not defined."""
        if isinstance(value, dict):
            return {self.expand(key): self.expand(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.expand(item) for item in value]
        if not isinstance(value, str) or not _MACRO.search(value):
            return value
        if whole := _MACRO.fullmatch(value):
            return self._value(whole[1], inside)  # it keeps the macro's type
        text = _MACRO.sub(lambda match: self._value(match[1], inside), value)
        if len(text) > _LONGEST:
            raise ValueError("its macros expand to more than 1 MiB")
        return text

    def command(self, text: str, shared: Mapping[str, str], remote_home: bool = False) -> str:
        """Return a command in our syntax. A macro stays a reference where `shared` has it as is.

        With `remote_home`, a ~ is escaped, since it may be meant for ssh or a container.
        """

        def insert(match: re.Match[str]) -> str:
            name = match["name"]
            if match["single"] or match["double"]:
                return str(self.expand(match[0]))
            if not name or name in _LEFT_FOR_LAUNCH:
                return match[0]
            value = self._value(name, ())
            # A fragment loses the spaces at its ends, which matters next to other text.
            before, after = text[: match.start()][-1:].strip(), text[match.end() :][:1].strip()
            spaced = (before and value[:1].isspace()) or (after and value[-1:].isspace())
            if not spaced and shared.get(name) == _escape(value, remote_home).strip():
                return match[0]
            return value if after else value.rstrip()

        lines = _escape(_MACRO_IN_CONTEXT.sub(insert, text), remote_home).strip().split("\n")
        # YAML can only show a block whose lines have no tab, and no space at the end.
        lines = [re.sub(r"^\t+", "  ", line).rstrip() for line in lines]
        return "\n".join(lines) + ("\n" if len(lines) > 1 else "")

    def fragments(self, taken: set[str]) -> dict[str, str]:
        """Return the macros that mean the same for every model, but for the names in `taken`."""
        found = {}
        for name in self._values:
            try:
                text = _escape(self._value(name, ()), remote_home=False).strip()
            except ValueError:
                continue
            unquoted = re.sub(rf"{_COMMENT}|{_QUOTED}|\\.", "", text)
            if name not in taken and not re.search(r"['\"]", unquoted):
                found[name] = text
        return found

    def _value(self, name: str, inside: tuple[str, ...]) -> str:
        if name in _LEFT_FOR_LAUNCH:
            return f"${{{name}}}"
        if name not in self._values:
            raise ValueError(f"the macro ${{{name}}} is not defined")
        if name in inside or len(inside) > 50:
            raise ValueError(f"the macro ${{{name}}} contains itself")
        value: str = self.expand(self._values[name], (*inside, name))
        return value


def our_variables(text: str) -> str:
    """Turn ${env.NAME} into ${NAME}."""
    return VARIABLE.sub(r"${\1}", text)


def _escape(text: str, remote_home: bool) -> str:
    """Quote what llama-swap passes on as it is, but our reader of commands would act on."""

    def escape(match: re.Match[str]) -> str:
        if match["single"]:
            return _REFERENCE.sub(lambda m: f"'\"{m[0]}\"'" if "." in m[0] else m[0], match[0])
        if match["double"]:
            pattern = rf"\\.|{_REFERENCE.pattern}|(\$(?=[\w{{]))"
            return re.sub(pattern, lambda m: r"\$" if m[1] else m[0], match[0])
        if match["operator"]:
            return f"'{match[0]}'"
        return f"\\{match[0]}" if match["bare"] or (match["home"] and remote_home) else match[0]

    return our_variables(_SPECIAL.sub(escape, text))
