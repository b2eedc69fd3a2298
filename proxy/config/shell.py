"""Splits a pasted command into words as a shell would. No shell runs it.

`shlex` cannot do this, because what is expanded depends on how each piece of a word is quoted.
"""

import re
from collections.abc import Mapping
from pathlib import Path

# Placeholders that stay in the words until a backend has a port and a process id.
PORT = "${PORT}"
PID = "${PID}"

_MAX_LENGTH = 1 << 20
_MAX_FRAGMENT_DEPTH = 64

_SYNTAX = re.VERBOSE | re.DOTALL
_LINE_CONTINUATION = r"""(?:
      \\ [ \t]* (?: \n | \Z )   # a backslash that ends a line
    | \\ [ \t]+ (?= - )         # the same once YAML has folded the lines: -c 512 \ --jinja
)"""
_QUOTED = r"""(?:
      ' [^']* '                 # 'taken as it is'
    | " (?: \\. | [^"\\] )* "   # "with $VARIABLES and \" escapes"
)"""
# A word is a run of pieces: --alias="my model"\!
_PIECE = re.compile(
    rf"""(?:
      {_QUOTED}
    | (?! {_LINE_CONTINUATION} ) \\.            # one escaped character
    | (?: \$\{{ [^}}]* \}} | [^\s'"\\] )+       # plain text; a variable's default may hold spaces
    )""",
    _SYNTAX,
)
_TOKEN = re.compile(
    rf"""
      \s+
    | {_LINE_CONTINUATION}
    | \\ [ \t]+                 # a stray backslash between words
    | \# [^\n]*                 # a comment
    | (?P<word> {_PIECE.pattern}+ )
    """,
    _SYNTAX,
)
_BRACED_VARIABLE = re.compile(
    r"""
    \$\{ (?P<braced> [\w.-]+? )             # ${NAME}
    (?: :- (?P<default> [^}]* ) )? \}       # ${NAME:-a default}
    """,
    _SYNTAX,
)
_VARIABLE = re.compile(rf"{_BRACED_VARIABLE.pattern} | \$ (?P<bare> [A-Za-z_]\w* )", _SYNTAX)
_ESCAPE_OR_VARIABLE = re.compile(rf"""\\ (?P<escaped> [$`"\\\n] ) | {_VARIABLE.pattern}""", _SYNTAX)
# Quoted and escaped text is matched too, so that a # inside it is not taken for a comment.
_COMMENT = re.compile(rf"{_QUOTED} | \\. | (?<!\S) (?P<comment> \# [^\n]* )", _SYNTAX)
_HOME = re.compile(
    r"""
    ^ (?P<assignment> (?: [A-Za-z_]\w* = )? ) ~ (?= / | $ )     # ~/models or CACHE=~/cache
    """,
    _SYNTAX,
)
# Pipes, lists and redirections: | || & && ; < > 2>&1 >>log.txt
OPERATOR = re.compile(r"\|\|?|&&?|;|[12&]?>>?(?:&\d|[\w/.~-]*)|<")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")


def split_command(text: str, fragments: Mapping[str, str], env: Mapping[str, str]) -> list[str]:
    """Return the words of a command, with fragments and variables expanded. Raises ValueError."""
    text = _insert_fragments(text, fragments, inside=(), expanded={})
    if "\0" in text:
        raise ValueError("it holds a NUL character; remove that")
    words, position = [], 0
    while position < len(text):
        token = _TOKEN.match(text, position)
        if token is None:
            line = text.count("\n", 0, position) + 1
            raise ValueError(
                f"unbalanced quote: the {text[position]} in the command's line {line} is open; "
                "close it, or put a backslash before it"
            )
        if word := token["word"]:
            if OPERATOR.fullmatch(word):
                raise ValueError(f"no shell runs this, so {word} cannot work; use a script")
            # As in a shell, a word that expands to nothing stays only if it was quoted.
            if (value := _unquote(word, env)) or word[0] in "'\"":
                words.append(value)
        position = token.end()
    return words


def is_assignment(word: str) -> bool:
    """Return whether a word has the form NAME=value."""
    return bool(_ASSIGNMENT.match(word))


def take_assignments(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """Separate a leading `A=1 B=2` or `env A=1` from the command that follows."""
    uses_env = len(words) > 1 and Path(words[0]).name == "env" and is_assignment(words[1])
    rest, variables = words[1:] if uses_env else words, {}
    while rest and is_assignment(rest[0]):
        name, value = rest[0].split("=", 1)
        variables[name], rest = value, rest[1:]
    return variables, rest


def expand_text(text: str, env: Mapping[str, str]) -> str:
    """Expand `~` and ${VAR} in a value that is not a command. Raises ValueError."""
    return _BRACED_VARIABLE.sub(lambda match: _value_of(match, env), _expand_home(text, env))


def _insert_fragments(
    text: str, fragments: Mapping[str, str], inside: tuple[str, ...], expanded: dict[str, str]
) -> str:
    """Replace each ${fragment} in the text, and drop its comments.

    Nested fragments multiply, so each is expanded once, and the length is checked as it grows.
    """
    # Comments go first: one may mention a fragment, or end one.
    text = _COMMENT.sub(lambda match: "" if match["comment"] else match[0], text)
    length = len(text)

    def insert(match: re.Match[str]) -> str:
        nonlocal length
        name = match["braced"]
        if name not in fragments:
            return match[0]
        if name in inside:
            raise ValueError(f"the fragment {name} contains itself")
        if len(inside) >= _MAX_FRAGMENT_DEPTH:
            raise ValueError(f"its fragments are nested more than {_MAX_FRAGMENT_DEPTH} deep")
        if name not in expanded:
            whole = _insert_fragments(fragments[name], fragments, (*inside, name), expanded)
            expanded[name] = whole.strip()
        length += len(expanded[name])
        _check_length(length)
        return expanded[name]

    _check_length(length)
    return _BRACED_VARIABLE.sub(insert, text)


def _check_length(length: int) -> None:
    if length > _MAX_LENGTH:
        raise ValueError("it is longer than 1 MiB with its fragments; check those")


def _unquote(word: str, env: Mapping[str, str]) -> str:
    def in_double_quotes(match: re.Match[str]) -> str:
        return match["escaped"].strip("\n") if match["escaped"] else _value_of(match, env)

    pieces = []
    for piece in _PIECE.findall(word):
        if piece[0] == "'":
            pieces.append(piece[1:-1])
        elif piece[0] == '"':
            pieces.append(_ESCAPE_OR_VARIABLE.sub(in_double_quotes, piece[1:-1]))
        elif piece[0] == "\\":
            pieces.append(piece[1])
        elif "$(" in piece or "`" in piece:
            raise ValueError("no shell runs this, so $(...) cannot work; use a script")
        else:
            plain = piece if pieces else _expand_home(piece, env)
            pieces.append(_VARIABLE.sub(lambda match: _value_of(match, env), plain))
    return "".join(pieces)


def _expand_home(text: str, env: Mapping[str, str]) -> str:
    return _HOME.sub(lambda match: f"{match['assignment']}{env.get('HOME') or Path.home()}", text)


def _value_of(variable: re.Match[str], env: Mapping[str, str]) -> str:
    name = variable["braced"] or variable["bare"]
    if (placeholder := f"${{{name}}}") in (PORT, PID):
        return placeholder
    if variable["default"] is not None:
        return env.get(name) or variable["default"]
    if name not in env:
        fix = f"set it, or write ${{{name}:-a default}}"
        if name.startswith("env."):  # llama-swap's spelling
            fix = f"write ${{{name.removeprefix('env.')}}}"
        raise ValueError(f"{placeholder} is not set; {fix}")
    return env[name]
