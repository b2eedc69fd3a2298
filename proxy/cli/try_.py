"""llama-dealer try: runs a model with other flags for a while, under its own name."""

import argparse
import shlex
import time

from proxy.catalog.build import NO_FILE, build_catalog
from proxy.catalog.models import Catalog, Model
from proxy.catalog.preflight import find_errors, missing_files
from proxy.catalog.trials import Trial, TrialsFile
from proxy.cli.connect import add_address_options
from proxy.cli.options import duration_argument
from proxy.cli.source import Source, add_source_options, source_of
from proxy.cli.terminal import remark, say
from proxy.config.load import suggest
from proxy.errors import DealerError, SettingError
from proxy.llama import flags
from proxy.llama.flags import CommandLine, is_flag
from proxy.text import duration
from proxy.tools.proxy_client import ProxyClient, find_proxy

_TAKE_UP_TIMEOUT = 20
_POLL_SECONDS = 0.2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] MODEL ([--for 4h] -- FLAGS | --end)"
    parser.add_argument("model", metavar="MODEL", help="a model or an alias")
    # With nargs="*", argparse would stop looking for FLAGS once it has met --for.
    words = parser.add_argument("flags", nargs="+", metavar="FLAGS", help="llama-server's flags")
    words.required = False
    parser.add_argument(
        "--for",
        dest="seconds",
        type=duration_argument,
        default="4h",
        metavar="TIME",
        help="how long to keep them (default: 4h)",
    )
    parser.add_argument("--end", action="store_true", help="go back to the configured flags now")
    add_source_options(parser)
    add_address_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.end == bool(args.flags) or (args.flags and not is_flag(args.flags[0])):
        raise DealerError("give either flags after --, as in `try qwen -- -ub 1024`, or --end")
    source = source_of(args)
    trials_file = TrialsFile(source.path or NO_FILE, source.env)
    trials = trials_file.read(time.time())
    # Ending a trial must work even while the configuration holds a mistake.
    name = args.model if args.model in trials else _model_name(source, args.model)
    if args.end:
        if trials.pop(name, None) is None:
            say(f"{name} is not trying any flags")
            return 0
        said = [f"{name} goes back to its configured flags after its replies in progress"]
    else:
        trials[name] = Trial(flags=args.flags, ends_at=time.time() + args.seconds)
        model = _checked(source.load(), name, trials[name])
        said = [
            f"For {duration(args.seconds)}, {name} runs as:",
            *(f"  {model.shown_command(deployment)}" for deployment in model.deployments),
            f"To stop sooner: {shlex.join([*try_words(source, args.url), name, '--end'])}",
        ]
    trials_file.write(trials)
    _wait_until_in_force(args, source, name, trials.get(name))
    say("\n".join(said))
    return 0


def try_words(source: Source, url: str | None) -> list[str]:
    """Return the start of a `try` command for the same configuration and proxy."""
    return ["llama-dealer", "try", *source.options, *(["--url", url] if url else [])]


def _model_name(source: Source, name: str) -> str:
    catalog = source.load()
    targets = catalog.find(name)
    if not targets:
        raise DealerError(f"unknown model {name}; {suggest(name, catalog.models)}")
    if name in catalog.config.pools:
        raise DealerError(f"{name} is a pool; name one of its models")
    return targets[0].model.name


def _checked(catalog: Catalog, name: str, trial: Trial) -> Model:
    """Return the model as the trial would run it. Raises DealerError if it could not load."""
    for flag in flags.OWNED:
        if CommandLine(["llama-server", *trial.flags], {}).is_written(flag):
            raise DealerError(f"the proxy sets {flag.spellings[0]} itself; leave it out")
    try:
        model = build_catalog(catalog.config, catalog.env, catalog, {name: trial}).models.get(name)
    except SettingError as error:
        raise DealerError(f"{name} could not start: {error}") from None
    if model is None or not model.settings.is_llama:
        raise DealerError(f"{name} is not a llama-server that this configuration starts")
    for deployment in model.all_deployments:
        for problem in (*missing_files(deployment), *find_errors(deployment)):
            raise DealerError(model.secrets.mask(f"{name} could not start: {problem}"))
    return model


def _wait_until_in_force(
    args: argparse.Namespace, source: Source, name: str, trial: Trial | None
) -> None:
    """Wait until the proxy has read the trials, so that the next request gets the right flags."""
    wanted = trial.ends_at if trial else None
    gives_up_at = time.monotonic() + _TAKE_UP_TIMEOUT
    try:
        proxy = find_proxy(source.env, source.path, args.url, args.api_key)
        while (is_pending := _trial_end(proxy, name) != wanted) and time.monotonic() < gives_up_at:
            time.sleep(_POLL_SECONDS)
    except DealerError as error:
        remark(f"this is stored, but no proxy has confirmed it: {error}")
        return
    if is_pending:
        raise DealerError(
            f"this is stored, but the proxy at {proxy.url} has not taken it up; run `try` as "
            "its user, on its machine, with the same --config and $XDG_STATE_HOME"
        )


def _trial_end(proxy: ProxyClient, name: str) -> float | None:
    """Return when the trial that the proxy has in force for a model ends."""
    trials = {model["name"]: model.get("trial") for model in proxy.call("/api/status")["models"]}
    return trial["ends_at"] if (trial := trials.get(name)) else None
