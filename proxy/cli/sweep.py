"""`sweep MODEL` finds a model's fastest settings."""

import argparse
from collections.abc import Callable
from pathlib import Path

from proxy.cli.connect import add_address_options
from proxy.cli.source import add_source_options, source_of
from proxy.cli.try_ import try_words
from proxy.config.load import read_text
from proxy.errors import DealerError
from proxy.llama.settings import CONTEXT_STEP
from proxy.tools.proxy_client import find_proxy
from proxy.tools.sweep.axes import env_axis, flag_axes
from proxy.tools.sweep.ranking import Goal, Rules
from proxy.tools.sweep.session import TRAINED_CONTEXT, Options, Session, plan_grid
from proxy.tools.sweep.workload import BUILT_IN_PROMPT, Workload

_SHARED = {"model", "vary"}  # words that may follow --vary, though the sweep has them too
_EXAMPLES = """\
examples:
  llama-dealer sweep gemma --groups solo pair --vary --spec-draft-n-max 2 3 4
  llama-dealer sweep deepseek --orders --vary --tensor-split 11,12,12,8 12,12,12,7
  llama-dealer sweep qwen --vary "-b 4096 -ub 256" "-b 2048 -ub 512" --load-mode mmap dio
  llama-dealer sweep qwen --max-context
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.usage = "%(prog)s MODEL [options] [--vary FLAG VALUE ... [FLAG VALUE ...]]"
    parser.formatter_class, parser.epilog = argparse.RawDescriptionHelpFormatter, _EXAMPLES
    parser.add_argument("model", metavar="MODEL", help="its name in the configuration")
    add_source_options(parser)
    add = parser.add_argument_group("what to try, in every combination").add_argument
    add("--groups", nargs="+", action="extend", default=[], metavar="GROUP", help="these groups")
    add("--orders", action="store_true", help="every order of the model's cards")
    add(
        "--env",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="these values of a variable",
    )
    add(
        "--vary",
        nargs=argparse.REMAINDER,
        help="comes last: llama-server's flags, each with its values. `unset` removes a flag, "
        "a switch is tried with and without, and flags in one pair of quotes go together",
    )
    add(
        "--max-context",
        nargs="?",
        const=TRAINED_CONTEXT,
        type=_at_least(CONTEXT_STEP),
        metavar="TOKENS",
        help="then find the winner's largest context (default: up to the model's own length)",
    )
    add = parser.add_argument_group("how to measure").add_argument
    source = parser.add_mutually_exclusive_group().add_argument
    source("--prompt", metavar="TEXT", help="the user's turn (default: a programming task)")
    source("--prompt-file", type=Path, metavar="FILE", help="the same, from a file")
    for flag, least, default, meaning in (
        ("--tokens", 2, 256, "the length of each reply"),
        ("--repeats", 2, Rules.repeats, "replies in each run, after the warm-up"),
        ("--rounds", 1, Rules.rounds, "runs of the best two and the baseline"),
    ):
        text = f"{meaning} (default: {default})"
        add(flag, type=_at_least(least), default=default, metavar="N", help=text)
    goals = [goal.value for goal in Goal]
    add("--rank-by", choices=goals, default="output", help="what counts (default: output)")
    add("--keep-losers", action="store_true", help="give clear losers all their repeats too")
    add = parser.add_argument
    add("--out", type=Path, metavar="FOLDER", help="for the results (default: sweep-MODEL-ID)")
    add("--fresh", action="store_true", help="start again instead of resuming")
    add("--dry-run", action="store_true", help="list the variants and their commands")
    add_address_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.vary == []:
        raise DealerError("--vary needs flags and values, as in `--vary --threads 4 8`")
    for word in args.vary or ():
        if word.startswith("--") and word[2:].replace("-", "_") in vars(args).keys() - _SHARED:
            raise DealerError(f"{word} is an option of the sweep; put it before --vary")
    workload = Workload(_prompt(args), args.tokens)
    axes = [*(env_axis(name, values) for name, *values in args.env), *flag_axes(args.vary or ())]
    groups = [name for word in args.groups for name in word.split(",") if name]
    source = source_of(args)
    grid = plan_grid(source.load(), args.model, axes, groups, args.orders)
    if args.dry_run:
        for number, variant in enumerate(grid.variants(), 1):
            command = variant.model.shown_command(variant.deployment)
            print(f"{number}. {variant.label}\n   {variant.problem or command}")
        return 0
    rules = Rules(Goal(args.rank_by), args.repeats, args.rounds, not args.keep_losers)
    try_command = try_words(source, args.url)
    options = Options(workload, rules, args.max_context, args.out, args.fresh, try_command)
    return Session(grid, options, find_proxy(source.env, source.path, args.url, args.api_key)).run()


def _prompt(args: argparse.Namespace) -> str:
    prompt = read_text(args.prompt_file) if args.prompt_file else args.prompt
    if prompt is not None and not prompt.strip():
        raise DealerError("the prompt is empty")
    return str(prompt or BUILT_IN_PROMPT).encode(errors="replace").decode()


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) < 1 << 31):
            raise argparse.ArgumentTypeError(f"expected a whole number, at least {least}")
        return int(text)

    return count
