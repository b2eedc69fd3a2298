"""Finds what would stop a model from starting, without touching a card."""

import asyncio
import os
from pathlib import Path

from proxy.catalog.models import Deployment, Model
from proxy.llama import flags
from proxy.llama.binary import find_program
from proxy.llama.devices import is_remote

_CONNECT_SECONDS = 3


def missing_files(deployment: Deployment) -> list[str]:
    """One sentence for each program or file that the command needs and does not find. Blocks."""
    if not deployment.argv:
        return []
    programs, files = {deployment.argv[0]}, []
    if deployment.is_llama:
        line = deployment.command_line()
        programs.update(filter(flags.is_llama_server, line.launcher))
        if len(line.launcher) == 2 and line.launcher[0] in ("sh", "bash"):
            programs, files = {line.launcher[0]}, [Path(line.launcher[1])]
        paths = [*line.items(flags.LORA), *line.values(flags.TEMPLATE_FILE)[-1:]]
        wanted = [*line.weight_files(), *map(Path, paths)]
        # A wrapper may change directory, so only llama-server's own relative paths are known.
        direct = flags.is_llama_server(line.launcher[-1])
        files += [path for path in wanted if direct or path.is_absolute()]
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


async def find_problem(model: Model, deployment: Deployment) -> str | None:
    problems = await asyncio.to_thread(missing_files, deployment)
    remote = await asyncio.gather(*map(_unreachable, filter(is_remote, deployment.cards)))
    problems += filter(None, remote)
    return (
        model.secrets.mask(f"{model.name} cannot start: {'; '.join(problems)}")
        if problems
        else None
    )


async def _unreachable(endpoint: str) -> str | None:
    host, _, port = endpoint.rpartition(":")
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            _, writer = await asyncio.open_connection(host.strip("[]"), int(port))
    except (OSError, ValueError) as error:
        return f"the RPC server {endpoint} does not answer ({str(error) or 'timed out'})"
    writer.close()
    return None
