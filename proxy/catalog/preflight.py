"""Finds what would stop a model from starting, so that no other model is evicted for nothing."""

import asyncio
import os
from pathlib import Path

from proxy.catalog.files import needed_files
from proxy.catalog.models import Deployment, Model
from proxy.concurrency import in_thread, with_timeout
from proxy.llama.binary import ANSWER_TIMEOUT, read_help, refuses
from proxy.llama.devices import is_rpc
from proxy.llama.files import find_program, is_compiled
from proxy.llama.flags import Problem
from proxy.llama.settings import has_model
from proxy.text import duration

_CONNECT_TIMEOUT = 3
# Long enough for a NAS to spin up, and for a rebuilt binary to print its help.
_FILES_TIMEOUT = 60 + ANSWER_TIMEOUT


async def find_problem(model: Model, deployment: Deployment) -> str | None:
    """Return why a load cannot work, or None. It touches no card, and ends in bounded time."""
    if model.is_remote:
        return None
    try:
        problems = await with_timeout(in_thread(_local_problems, deployment), _FILES_TIMEOUT)
    except TimeoutError:
        problems = [f"its files did not open within {duration(_FILES_TIMEOUT)}; check their disk"]
    unreachable = await asyncio.gather(*map(_unreachable, filter(is_rpc, deployment.cards)))
    if problems := [*problems, *filter(None, unreachable)]:
        return model.secrets.mask(f"{model.name} cannot start: {'; '.join(problems)}")
    return None


def find_errors(deployment: Deployment) -> list[Problem]:
    """Return the mistakes in a command that are sure to stop its load. Blocks."""
    if not deployment.is_llama:
        return []
    line = deployment.command_line()
    name, program = Path(line.program).name, find_program(line.program, line.env)
    # A wrapper script may add a model, or take flags of its own.
    if name not in ("llama-server", "llama") and not (program and is_compiled(program)):
        return []
    help = read_help(line)
    errors: list[Problem] = []
    if help:
        errors += [mistake for mistake in help.mistakes(line.args, name) if refuses(line, mistake)]
    is_llama_server = help or (program is None and line.names_llama_server)
    if is_llama_server and not has_model(line):
        errors.append(Problem("the command names no model", "add --model FILE or -hf REPOSITORY"))
    return errors


def missing_files(deployment: Deployment) -> list[str]:
    """Return a sentence for each program or file that the command needs and lacks. Blocks."""
    if not deployment.argv:
        return []
    programs, files = {deployment.argv[0]}, []
    if deployment.is_llama:
        line = deployment.command_line()
        if len(line.launcher) == 2 and line.launcher[0] in ("sh", "bash"):
            files.append(Path(line.program))
        elif line.names_llama_server:
            programs.add(line.program)
        # A wrapper may change directory, so only a server's own relative paths are known.
        is_direct = line.names_llama_server or deployment.help is not None
        files += [path for path in needed_files(line) if is_direct or path.is_absolute()]
    env = deployment.environment()
    return [
        *(
            f"the program {name} is not {'there or not executable' if '/' in name else 'on PATH'}"
            for name in sorted(programs)
            if not find_program(name, env)
        ),
        *(
            f"the file {path} {'cannot be read' if os.access(path, os.F_OK) else 'does not exist'}"
            for path in files
            if not os.access(path, os.R_OK)
        ),
    ]


def _local_problems(deployment: Deployment) -> list[str]:
    return missing_files(deployment) or list(map(str, find_errors(deployment)))


async def _unreachable(endpoint: str) -> str | None:
    host, _, port = endpoint.rpartition(":")
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            _, writer = await asyncio.open_connection(host.strip("[]"), int(port))
    except (OSError, ValueError, OverflowError) as error:
        return f"the RPC server {endpoint} does not answer ({str(error) or 'timed out'})"
    writer.close()
    return None
