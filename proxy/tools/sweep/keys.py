"""The keys by which a sweep finds its folder again, and a run finds its variant.

They are part of the resume file's format 1: any change to what is hashed here, or to its order,
loses the interrupted sweeps on users' disks. Everything here blocks.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from stat import S_ISREG

import xxhash

from proxy.catalog.models import Deployment
from proxy.llama import flags
from proxy.llama.files import find_program
from proxy.llama.flags import CommandLine, split_options
from proxy.tools.sweep.axes import Spellings

_TUNING_VARIABLES = ("GGML_", "LLAMA_", "CUDA_", "HIP_", "HSA_", "ROCR_", "OMP_", "VK_", "LD_")
# The tables below are frozen with the format, and must not follow llama.cpp.
# These flags are hashed under their long names, even where the binary's --help is not used.
_SPELLINGS = """
--model -m; --hf-repo -hf -hfr; --model-url -mu; --docker-repo -dr; --mmproj -mm;
--spec-draft-model --model-draft -md; --spec-draft-hf --hf-repo-draft -hfd -hfrd; --mmproj-url -mmu;
--mmproj-offload; --no-mmproj-offload; --device -dev; --spec-draft-device --device-draft -devd;
--mmproj-device -mmdev; --split-mode -sm; --main-gpu -mg; --tensor-split -ts; --override-tensor -ot;
--spec-draft-override-tensor --override-tensor-draft -otd; --n-gpu-layers --gpu-layers -ngl;
--fit -fit; --fit-target -fitt; --fit-ctx -fitc; --cpu-moe -cmoe; --n-cpu-moe -ncmoe;
--direct-io -dio; --ctx-size -c; --parallel -np; --kv-unified -kvu; --ubatch-size -ub;
--cache-ram -cram; --verbosity --log-verbosity -lv; --embeddings --embedding; --reranking --rerank
"""
# The values of these are not searched for the names of files.
_NOT_SEARCHED = re.compile(
    r"-(t|tb|C|Cr|Cb|Crb|c|b|ub|n|s|v|a|lv|to|dev|sm|ts|mg|ot|ngl|cmoe|ncmoe|fit[tc]?|n?dio|cram"
    r"|md|devd|ngld|otd|lc[sd]|mmdev)"
    r"|--(spec-|log-|threads|cpu-|prio|poll|fit|reasoning|chat-template|dry-|lookup-cache).*"
    r"|--.*(-draft|-penalty|gpu-layers|batch-size|mmap|direct-io|jinja|warmup|webui)"
    r"|--(ctx-size|device|mmproj-device|split-mode|tensor-split|main-gpu|override-tensor|n-cpu-moe"
    r"|rpc|numa|mlock|cache-ram|temp|temperature|top-k|top-p|min-p|seed|predict|n-predict|verbose"
    r"|verbosity|metrics|timeout|host|port|path|alias|slot-save-path|api-key|hf-token)"
)
_NOT_SEARCHED_VARIABLE = re.compile(r"^LLAMA_(DEALER|LOG|API)_|VISIBLE")


def digest(*parts: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(parts).encode())


def sweep_id(variant_keys: Sequence[str], prompt: str, tokens: int) -> str:
    hashed = f"({list(variant_keys)!a}, Workload(prompt={prompt!a}, tokens={tokens}))"
    return xxhash.xxh3_64_hexdigest(hashed.encode())


def variant_key(model: str, deployment: Deployment) -> str:
    """Hash a command with its variables, binary and files. The order of its flags is ignored."""
    line = deployment.command_line()
    help = deployment.help if flags.is_llama_server(line.launcher[-1]) else None
    spellings = Spellings(map(str.split, _SPELLINGS.split(";")), help)
    # A switch keeps its spelling, since --jinja and --no-jinja are one flag.
    options = [
        (spellings.name(flag) if values else flag, list(values))
        for flag, values in split_options(line.args)
    ]
    options.sort(key=lambda option: spellings.name(option[0]))
    tuning = {k: v for k, v in line.env.items() if k.startswith(_TUNING_VARIABLES)}
    return digest(
        _named_files_key(model, line, options),
        (line.launcher, options, deployment.cards),
        sorted((tuning | dict(deployment.env)).items()),
        [(s.st_size, s.st_mtime_ns) for s in _stats([*line.weight_files(), *_libraries(line)])],
    )


def _named_files_key(model: str, line: CommandLine, options: list[tuple[str, list[str]]]) -> str:
    """Hash the state of the programs, and of any file that a value names, such as an adapter."""
    settings = [[name, value] for name, value in sorted(line.env.items()) if _is_searched(name)]
    settings += [[flag, *values] for flag, values in options if not _NOT_SEARCHED.fullmatch(flag)]
    values = [value for setting in settings for value in setting[1:]]
    # Adapters and control vectors come as a,b and as a:scale.
    names = {name for value in values for name in (value, *re.split("[,:]", value))}
    programs = [find_program(word, line.env) or Path(word) for word in line.launcher]
    files = _stats([*programs, *line.weight_files(flags.MODEL), *map(Path, sorted(names))])
    stamps = [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in files if S_ISREG(s.st_mode)]
    return digest(model, line.launcher[-1], settings, stamps)


def _is_searched(variable: str) -> bool:
    if variable.startswith("LLAMA_ARG_"):
        flag = "--" + variable.removeprefix("LLAMA_ARG_").lower().replace("_", "-")
        return not _NOT_SEARCHED.fullmatch(flag)
    return variable.startswith(("LLAMA_", "GGML_")) and not _NOT_SEARCHED_VARIABLE.search(variable)


def _libraries(line: CommandLine) -> Iterator[Path]:
    """Yield llama.cpp's libraries: a rebuild may change these and leave the program as it was."""
    if program := find_program(line.program, line.env):
        for folder in (program.resolve().parent, program.resolve().parent.parent / "lib"):
            yield from sorted([*folder.glob("libggml*.so"), *folder.glob("libllama*.so")])


def _stats(files: Iterable[Path]) -> Iterator[os.stat_result]:
    for file in files:
        with contextlib.suppress(OSError):
            yield file.stat()
