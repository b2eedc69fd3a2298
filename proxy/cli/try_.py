"""llama-dealer try: runs a model with other flags for a while, under its own name."""

import argparse
import os
import shlex
import time

from proxy.catalog.build import build_catalog
from proxy.catalog.models import Model
from proxy.catalog.preflight import find_errors, missing_files
from proxy.catalog.trials import Trial, TrialsFile
from proxy.cli.options import add_config_option, duration_argument
from proxy.config.load import ConfigFile, suggest
from proxy.errors import DealerError
from proxy.llama.flags import is_flag
from proxy.text import duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-c FILE] MODEL ([--for 4h] -- FLAGS | --end)"
    parser.add_argument("model", metavar="MODEL", help="a model or an alias")
    # With nargs="*", argparse would stop looking for FLAGS once it has met --for.
    flags = parser.add_argument("flags", nargs="+", metavar="FLAGS", help="llama-server's flags")
    flags.required = False
    parser.add_argument(
        "--for",
        dest="seconds",
        type=duration_argument,
        default="4h",
        metavar="TIME",
        help="how long to keep them (default: 4h)",
    )
    parser.add_argument("--end", action="store_true", help="go back to the configured flags now")
    add_config_option(parser)


def run(args: argparse.Namespace) -> int:
    if args.end == bool(args.flags) or (args.flags and not is_flag(args.flags[0])):
        raise DealerError("give either flags after --, as in `try qwen -- -ub 1024`, or --end")
    trials_file = TrialsFile(args.config, os.environ)
    trials = trials_file.read(time.time())
    # Ending a trial must work even while the configuration holds a mistake.
    name = args.model if args.model in trials else _model_name(args)
    if args.end:
        if trials.pop(name, None) is None:
            print(f"{name} is not trying any flags")
            return 0
        trials_file.write(trials)
        print(f"{name} goes back to its configured flags, once its replies in progress have ended")
        return 0
    trials[name] = Trial(flags=args.flags, ends_at=time.time() + args.seconds)
    model = _checked(args, name, trials[name])
    trials_file.write(trials)
    print(f"For {duration(args.seconds)}, {name} runs as:")
    print(*(f"  {model.shown_command(d)}" for d in model.deployments), sep="\n")
    print(f"To stop sooner: llama-dealer try {shlex.quote(name)} --end")
    return 0


def _model_name(args: argparse.Namespace) -> str:
    file = ConfigFile(args.config, os.environ)
    with file.locating():
        catalog = build_catalog(file.parse(), os.environ)
    targets = catalog.find(args.model)
    if not targets:
        raise DealerError(f"unknown model {args.model}; {suggest(args.model, catalog.models)}")
    if args.model in catalog.config.pools:
        raise DealerError(f"{args.model} is a pool; name one of its models")
    return targets[0].model.name


def _checked(args: argparse.Namespace, name: str, trial: Trial) -> Model:
    """Return the model as the trial would run it. Raises DealerError if it could not load."""
    file = ConfigFile(args.config, os.environ)
    with file.locating():
        model = build_catalog(file.parse(), os.environ, trials={name: trial}).models.get(name)
    if model is None or not model.settings.is_llama:
        raise DealerError(f"{name} is not a llama-server that this configuration starts")
    for deployment in model.all_deployments:
        for problem in (*missing_files(deployment), *find_errors(deployment)):
            raise DealerError(model.secrets.mask(f"{name} could not start: {problem}"))
    return model
