import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.config.shell import split_command, take_assignments

ENV = {"HOME": "/home/user"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a --parallel 1\\\n--jinja", ["a", "--parallel", "1", "--jinja"]),
        ("a \\  \n -b", ["a", "-b"]),
        ("a \\ --b \\ -c", ["a", "--b", "-c"]),
        ("a \\\n# it's off: --b \\\n-c # 'why\n-d", ["a", "-c", "-d"]),
        ("a#b '#c' \"\" ''", ["a#b", "#c", "", ""]),
        ("""a '{"x": "$HOME"}' "\\"q\\" \\$HOME" """, ["a", '{"x": "$HOME"}', '"q" $HOME']),
        ("~/a '~/b' c~ $HOME/d", ["/home/user/a", "~/b", "c~", "/home/user/d"]),
        ("${UNSET:-x y} ${UNSET:-} $PORT '${PORT}'", ["x y", "${PORT}", "${PORT}"]),
        ("kill ${PID} $PID", ["kill", "${PID}", "${PID}"]),
        ("/my\\ models/a.gguf", ["/my models/a.gguf"]),
        ("a\N{NO-BREAK SPACE}-b", ["a", "-b"]),
        ("-ot 'ffn_(up|down)$=CPU' '|'", ["-ot", "ffn_(up|down)$=CPU", "|"]),
    ],
)
def test_splitting(text, words):
    assert split_command(text, {}, ENV) == words


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\n-b 'c", "the ' in the command's line 2 is open"),
        ("a | tee log", "no shell runs this"),
        ("a 2>&1", "no shell runs this"),
        ("a -t $(nproc)", "no shell runs this"),
        ("a ${UNSET}", "is not set"),
        ("a ${env.HOME}", r"write \$\{HOME\}"),
        ("a \0", "NUL"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(ValueError, match=message):
        split_command(text, {}, ENV)


def test_fragments_nest_and_stay_out_of_comments():
    fragments = {"base": "server ${gpu} # trailing", "gpu": "-ngl all\n--device ROCm1"}
    assert split_command("${base} -a # not ${gpu}\n-b", fragments, ENV) == [
        *("server", "-ngl", "all", "--device", "ROCm1", "-a", "-b")
    ]


def test_a_fragment_cannot_contain_itself_or_grow_without_bound():
    with pytest.raises(ValueError, match="contains itself"):
        split_command("${a}", {"a": "${b}", "b": "${a}"}, ENV)
    doubling = {f"f{n}": f"${{f{n + 1}}} ${{f{n + 1}}}" for n in range(40)} | {"f40": "x" * 9000}
    with pytest.raises(ValueError, match="longer than"):
        split_command("${f0}", doubling, ENV)


def test_fragments_that_multiply_are_expanded_once_each():
    def ninefold(innermost, depth=11):
        return {f"f{n}": f"${{f{n + 1}}}" * 9 for n in range(depth)} | {f"f{depth}": innermost}

    assert split_command("a ${f0}", ninefold(""), ENV) == ["a"]  # 31 billion uses
    with pytest.raises(ValueError, match="longer than"):
        split_command("${f0}", ninefold("x"), ENV)
    with pytest.raises(ValueError, match="more than 64 deep"):
        split_command("${f0}", ninefold("", depth=2000), ENV)


def test_leading_assignments():
    assert take_assignments(["env", "A=1", "B=", "run", "C=2"]) == (
        {"A": "1", "B": ""},
        ["run", "C=2"],
    )


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.text("ab '\"\\$#~|\n{}-é", max_size=8), max_size=5))
def test_whatever_a_shell_would_quote_comes_back(words):
    assert split_command(shlex.join(words), {}, ENV) == words
