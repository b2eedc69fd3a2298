"""Tells when the files that a deployment runs have changed."""

from collections.abc import Hashable
from pathlib import Path

from proxy.catalog.models import Deployment
from proxy.llama import flags
from proxy.llama.files import file_stamp, program_files


def file_stamps(deployment: Deployment) -> Hashable:
    """Return a value that changes when the program, its libraries or a model file does. Blocks."""
    if not deployment.argv:
        return ()
    programs, files = [deployment.argv[0]], []
    if deployment.is_llama:
        line = deployment.command_line()
        programs.append(line.program)
        files = [Path(line.program), *needed_files(line)]  # the first, for `python server.py`
    env = deployment.environment()
    files += [file for program in dict.fromkeys(programs) for file in program_files(program, env)]
    return tuple(file_stamp(file) for file in files)


def needed_files(line: flags.CommandLine) -> list[Path]:
    """Return the weights, adapters and chat template that a llama-server command reads."""
    others = [*line.all_items(flags.LORA), *line.values(flags.TEMPLATE_FILE)[-1:]]
    return [*line.weight_files(), *map(Path, others)]
