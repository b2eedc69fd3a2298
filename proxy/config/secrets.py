"""Finds the secrets in a command and its environment, to mask them wherever they are shown."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

_SECRET_WORD = r"(?:(?:api)?keys?|token|secret|password|passwd|pass|pat|auth|credentials?)\d*"
_SECRET_NAME = re.compile(
    rf"""
      (?i: (?:^|[-_]) {_SECRET_WORD} (?:[-_]\d+)? $     # --api-key, API_KEY_2
         | token$ | password$ | secret | ^-hft$ )
    # In a variable's name the word may stand anywhere (HF_TOKEN_READ), unless the value only
    # points at the secret (API_KEY_FILE).
    | ^ (?=[A-Z0-9_]+$) (?!.*_(?:FILE|PATH|DIR|SOCK|URL)$) (?:.*_)? (?i:{_SECRET_WORD}) _
    """,
    re.VERBOSE,
)
# A name and its value inside one word: token=abc, {"apiKey": "abc"}, x-api-key: abc
_NAME_AND_VALUE = re.compile(r"""(?<![\w-])([\w-]+)['"]?[=: ]+['"]?(?=([^\s'"&]+))""")
_CREDENTIAL = re.compile(
    r"""
      :// (?: [^/\s:@]* : ([^/\s]+) | ([^/\s:@]{8,}) ) @    # ://user:password@ or ://token@
    | (?:Bearer|Basic) \s+ ([^\s'"]+)
    """,
    re.VERBOSE,
)
_MASK = "***"
# A shorter text, such as "x", is likely to turn up by chance inside other words.
_DISTINCTIVE_LENGTH = 8


def secrets_in(env: Mapping[str, str]) -> list[str]:
    """Return the secrets in the proxy's environment, which a command or its log may repeat."""
    return [
        value
        for name, value in env.items()
        if len(value) >= _DISTINCTIVE_LENGTH and _SECRET_NAME.search(name)
    ]


@dataclass(frozen=True)
class Secrets:
    """The values that must not be shown of one model, longest first."""

    values: tuple[str, ...] = field(default=(), repr=False)

    @classmethod
    def find(
        cls, words: Sequence[str], env: Mapping[str, str], known: Iterable[str | None] = ()
    ) -> "Secrets":
        """Collect the `known` secrets, and those in a command's words and own variables."""
        named = list(env.items())
        named += [(a, b) for a, b in pairwise(words) if a[:1] == "-" and not b.startswith("--")]
        found = {value for value in known if value}
        for text in (*words, *env.values()):
            named += _NAME_AND_VALUE.findall(text)
            found.update("".join(groups) for groups in _CREDENTIAL.findall(text))
        found.update(value for name, value in named if value and _SECRET_NAME.search(name))
        parts = [part for value in found for part in value.split(",")]
        found.update(part for part in parts if len(part) >= _DISTINCTIVE_LENGTH)
        return cls(tuple(sorted(found, key=lambda value: (-len(value), value))))

    def mask(self, text: str) -> str:
        """Replace each secret with ***; a short one only where it stands as a whole word."""
        for value in self.values:
            if len(value) >= _DISTINCTIVE_LENGTH:
                text = text.replace(value, _MASK)
            elif value in text:
                text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", _MASK, text)
        return text
