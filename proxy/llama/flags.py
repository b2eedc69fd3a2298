"""The llama-server flags that the proxy must understand, and a command line that reads them.

Any other flag passes through unread, and `help` knows it from the binary. To act on a new flag,
add it to the table below, and say what it amounts to in `settings`. One that names a card also
goes into `PART_DEVICES`, or the card would be left out of the claim.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from proxy.config.shell import is_assignment


@dataclass(frozen=True)
class Flag:
    """One setting of llama-server, in all the ways that it can be given."""

    spellings: tuple[str, ...]  # the first is the one that the proxy writes
    variable: str | None = None
    takes_value: bool = True  # otherwise it is a switch
    negations: tuple[str, ...] = ()  # spellings that turn a switch off
    former_variable: str | None = None  # the name that older builds read


class Option(NamedTuple):
    """A flag as a command gives it, with the words that follow it."""

    flag: str
    values: tuple[str, ...]


class EnvWords(NamedTuple):
    """What a launcher such as `nice env -u A B=1 llama-server` does to the variables."""

    changes: Mapping[str, str | None]  # None unsets one
    positions: frozenset[int]  # of the words that make those changes
    clears_all: bool


@dataclass(frozen=True)
class Problem:
    """Something wrong or risky in a command, and what its author can do about it."""

    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}; {self.fix}"


def _flag(spellings: str, variable: str | None = None) -> Flag:
    return Flag(tuple(spellings.split()), variable and f"LLAMA_ARG_{variable}")


def _switch(spellings: str, variable: str, off: str = "") -> Flag:
    return Flag(tuple(spellings.split()), f"LLAMA_ARG_{variable}", False, tuple(off.split()))


# Which files it loads.
MODEL = _flag("--model -m", "MODEL")
SHARD = _flag("--shard --ple", "SHARD")
HF_REPO = _flag("--hf-repo -hf -hfr", "HF_REPO")
MODEL_URL = _flag("--model-url -mu", "MODEL_URL")
DOCKER_REPO = _flag("--docker-repo -dr", "DOCKER_REPO")
DRAFT_MODEL = _flag("--spec-draft-model --model-draft -md", "SPEC_DRAFT_MODEL")
DRAFT_HF_REPO = _flag("--spec-draft-hf --hf-repo-draft -hfd -hfrd", "SPEC_DRAFT_HF_REPO")
SPEC_TYPE = _flag("--spec-type", "SPEC_TYPE")
PROJECTOR = _flag("--mmproj -mm", "MMPROJ")
PROJECTOR_URL = _flag("--mmproj-url -mmu", "MMPROJ_URL")
NO_PROJECTOR = _switch("--no-mmproj --no-mmproj-auto", "NO_MMPROJ_AUTO")
LORA = _flag("--lora")
TEMPLATE_FILE = _flag("--chat-template-file", "CHAT_TEMPLATE_FILE")
LOAD_MODE = _flag("--load-mode -lm", "LOAD_MODE")
DIRECT_IO = _switch("--direct-io -dio", "DIO", off="--no-direct-io -ndio")  # up to build 9222
ROUTER = (_flag("--models-dir", "MODELS_DIR"), _flag("--models-preset", "MODELS_PRESET"))

# Which cards it uses.
PROJECTOR_VARIABLE = "MTMD_BACKEND_DEVICE"
DEVICE = _flag("--device -dev", "DEVICE")
DRAFT_DEVICE = _flag("--spec-draft-device --device-draft -devd")
PROJECTOR_DEVICE = Flag(("--mmproj-device", "-mmdev"), PROJECTOR_VARIABLE)
PROJECTOR_OFFLOAD = _switch("--mmproj-offload", "MMPROJ_OFFLOAD")
NO_PROJECTOR_OFFLOAD = _switch("--no-mmproj-offload", "NO_MMPROJ_OFFLOAD")
SPLIT_MODE = _flag("--split-mode -sm", "SPLIT_MODE")
MAIN_GPU = _flag("--main-gpu -mg", "MAIN_GPU")
TENSOR_SPLIT = _flag("--tensor-split -ts", "TENSOR_SPLIT")
OVERRIDE_TENSOR = _flag("--override-tensor -ot", "OVERRIDE_TENSOR")
DRAFT_OVERRIDE_TENSOR = _flag("--spec-draft-override-tensor --override-tensor-draft -otd")
RPC = _flag("--rpc", "RPC")
# The flags that put one part of a model on cards of its own. Those cards join the model's claim.
PART_DEVICES = {DRAFT_DEVICE: "the draft", PROJECTOR_DEVICE: "the projector"}
TENSOR_RULES = (OVERRIDE_TENSOR, DRAFT_OVERRIDE_TENSOR)  # their values are like `pattern=ROCm1`
NAMING_CARDS = (DEVICE, *PART_DEVICES, *TENSOR_RULES)

# What may stay on the CPU.
OP_OFFLOAD = Flag(("--op-offload",), takes_value=False, negations=("--no-op-offload",))
GPU_LAYERS = _flag("--n-gpu-layers --gpu-layers -ngl", "N_GPU_LAYERS")
FIT = _flag("--fit -fit", "FIT")
FIT_TARGET = _flag("--fit-target -fitt", "FIT_TARGET")
FIT_CONTEXT = _flag("--fit-ctx -fitc", "FIT_CTX")
CPU_MOE = _switch("--cpu-moe -cmoe", "CPU_MOE")
N_CPU_MOE = _flag("--n-cpu-moe -ncmoe", "N_CPU_MOE")
N_CPU_FFN = _flag("--n-cpu-ffn -ncffn", "N_CPU_FFN")

# Its slots and their cache.
CONTEXT = _flag("--ctx-size -c", "CTX_SIZE")
PARALLEL = _flag("--parallel -np", "N_PARALLEL")
KV_UNIFIED = _switch("--kv-unified -kvu", "KV_UNIFIED", off="--no-kv-unified -no-kvu")
KV_PER_SLOT = _flag("--kv-unified-per-slot", "KV_UNIFIED_PER_SLOT")
OVERRIDE_KV = _flag("--override-kv")
ROPE_SCALING = _flag("--rope-scaling", "ROPE_SCALING_TYPE")
ROPE_SCALE = _flag("--rope-scale", "ROPE_SCALE")
ROPE_FREQUENCY_SCALE = _flag("--rope-freq-scale", "ROPE_FREQ_SCALE")
YARN_CONTEXT = _flag("--yarn-orig-ctx", "YARN_ORIG_CTX")
MICROBATCH = _flag("--ubatch-size -ub", "UBATCH")
FLASH_ATTENTION = _flag("--flash-attn -fa", "FLASH_ATTN")
KEY_TYPE = _flag("--cache-type-k -ctk", "CACHE_TYPE_K")
VALUE_TYPE = _flag("--cache-type-v -ctv", "CACHE_TYPE_V")
FULL_WINDOW = _switch("--swa-full", "SWA_FULL")
CACHE_RAM = _flag("--cache-ram -cram", "CACHE_RAM")
CACHE_IDLE_SLOTS = _switch("--cache-idle-slots", "CACHE_IDLE_SLOTS", off="--no-cache-idle-slots")
CHECKPOINTS = _flag("--ctx-checkpoints --swa-checkpoints -ctxcp", "CTX_CHECKPOINTS")
SLEEP_IDLE = _flag("--sleep-idle-seconds")

# What it serves and logs.
EMBEDDINGS = _switch("--embeddings --embedding", "EMBEDDINGS")
RERANK = _switch("--reranking --rerank", "RERANKING")
POOLING = _flag("--pooling", "POOLING")
OFFLINE = _switch("--offline", "OFFLINE")
LOG_FILE = _flag("--log-file", "LOG_FILE")
LOG_JSONL = _switch("--log-jsonl", "LOG_JSONL", off="--no-log-jsonl")
VERBOSE = Flag(("--verbose", "--log-verbose", "-v"), takes_value=False)
METRICS = _switch("--metrics", "ENDPOINT_METRICS")
SLOTS_ENDPOINT = _switch("--slots", "ENDPOINT_SLOTS", off="--no-slots")
CONNECT = _switch("--connect", "CONNECT")
UI_CONFIG = _flag("--ui-config --webui-config", "UI_CONFIG")
UI_CONFIG_FILE = _flag("--ui-config-file --webui-config-file", "UI_CONFIG_FILE")
VERBOSITY = Flag(
    ("--verbosity", "--log-verbosity", "-lv"),
    "LLAMA_ARG_LOG_VERBOSITY",
    former_variable="LLAMA_LOG_VERBOSITY",
)

# How it is reached. The proxy replaces all of these.
HOST = _flag("--host", "HOST")
PORT = _flag("--port", "PORT")
ALIAS = _flag("--alias -a", "ALIAS")
SLOT_FOLDER = _flag("--slot-save-path", "SLOT_SAVE_PATH")
API_KEY = Flag(("--api-key",), "LLAMA_API_KEY")
API_KEY_FILE = _flag("--api-key-file", "API_KEY_FILE")
URL_CHANGING = (
    _flag("--api-prefix", "API_PREFIX"),
    _flag("--ssl-key-file", "SSL_KEY_FILE"),
    _flag("--ssl-cert-file", "SSL_CERT_FILE"),
)
REUSE_PORT = _switch("--reuse-port", "REUSE_PORT")
OWNED = (HOST, PORT, ALIAS, SLOT_FOLDER, API_KEY, API_KEY_FILE, REUSE_PORT, *URL_CHANGING)

# Every flag of the table above.
KNOWN = (
    *(value for value in list(globals().values()) if isinstance(value, Flag)),
    *ROUTER,
    *URL_CHANGING,
)

# Flags that leave the contents of the KV cache alone, without their dashes. Any other flag is
# taken to change them, so that one which llama.cpp adds later can never cause a wrong restore.
_CACHE_NEUTRAL = re.compile(
    r"""
    # Where and how fast the model runs.
      dev | device | sm | split-mode | ts | tensor-split | mg | main-gpu | ot | override-tensor
    | ngl | .*gpu-layers | n?cmoe | n-cpu-moe | ncffn | n-cpu-ffn | moe-cache-.* | fit.* | rpc
    | mmdev | mmproj-device | t | tb | threads.* | C | Cr | Cb | Crb | cpu-.* | prio.* | poll.*
    | numa | b | ub | ubatch | batch | .*batch-size
    # How it is loaded.
    | lm | load-mode | lzm | lazy-mode | .*mmap | mlock | n?dio | .*direct-io | .*warmup | hf-token
    | sleep-idle-seconds
    # How much cache there is.
    | c | ctx-size | kv-unified-per-slot | cram | cache-ram | ctxcp | (ctx|swa)-checkpoints
    | cms | checkpoint-min-.* | (no-)?cache-idle-slots
    # Drafting.
    | spec-.* | .*-draft | md | devd | ngld | otd | lc[sd] | lookup-cache.*
    # The prompt's text, which is compared anyway, and what is done with predictions.
    | .*jinja | chat-template.* | (no-)?reasoning.* | n | (n-)?predict | s | seed | temp(erature)?
    | top-k | top-p | min-p | dry-.* | .*-penalty
    # Serving and logging.
    | host | port | path | a | alias | api-.* | ssl-.* | cors-.* | (no-)?(web)?ui(-.*)? | timeout
    | to | sse-ping-interval | slot-save-path | (endpoint-)?metrics | v | lv | verbos.* | log-.*
    """,
    re.VERBOSE,
)
_CACHE_NEUTRAL_VARIABLE = re.compile(r"^LLAMA_(DEALER|LOG|API|APP)_|VISIBLE")

# Flags such as --gpt-oss-20b-default and --fim-qwen-7b-spec stand for a model to download.
_MODEL_PRESET = re.compile(r"--(?!spec-).+-(default|spec)")
_FLAG_WORD = re.compile(r"--?[A-Za-z]")
_SHARD_NUMBER = re.compile(r"-\d{5}-of-(\d{5})\.gguf$")
_SUBCOMMANDS = ("serve", "server")  # as in `llama serve`
# Programs that run a command in a container or on another machine.
_RUNS_ELSEWHERE = (
    *("docker", "docker-compose", "podman", "nerdctl", "kubectl", "lxc", "incus"),
    *("ssh", "mosh"),
)
# Programs that run the rest of their command line, and the words that are still their own.
_PREFIX_PROGRAMS = ("env", "numactl", "taskset", "nice", "ionice", "chrt", "stdbuf", "nohup")
_PREFIX_ARGUMENT = re.compile(r"-.*|[\d,-]+|0x[\da-fA-F]+|all")
_UNSET_OPTION = re.compile(r"(?:-u|--unset=?)(?P<name>.*)")  # of `env`; the name may follow

_SYSTEM_INI = Path("/etc/llama.cpp/config.ini")
_INI_LINE = re.compile(
    r"""
    ^ (?: \[ [ \t]* (?P<section> [^\]\n]*? ) [ \t]* \]                      # [*]
        | (?P<key> [A-Za-z_][\w.-]* ) [ \t]* = (?P<value> [^;#\n]* ) )      # ctx-size = 512 ; note
    """,
    re.VERBOSE | re.MULTILINE,
)

# The keys and values of llama.cpp's config.ini files, in the order in which they apply.
Ini = tuple[tuple[str, str], ...]


def ini_files(env: Mapping[str, str]) -> tuple[Path, Path]:
    """Return the system's and the user's config.ini, which llama.cpp reads without being asked."""
    folder = env.get("XDG_CONFIG_HOME") or Path(env.get("HOME") or Path.home(), ".config")
    return _SYSTEM_INI, Path(folder, "llama.cpp", "config.ini")


def read_ini(env: Mapping[str, str]) -> Ini:
    """Return what the config.ini files set for a llama-server in this environment. Blocks."""
    found: list[tuple[str, str]] = []
    for file in ini_files(env):
        with contextlib.suppress(OSError):
            sections: dict[str, dict[str, str]] = {"*": {}, "default": {}}
            section = sections["default"]
            for match in _INI_LINE.finditer(file.read_text("utf-8", "surrogateescape")):
                if match["key"]:
                    section[match["key"]] = match["value"].strip()
                else:
                    section = sections[match["section"]] = {}
            found += [*sections["*"].items(), *sections["default"].items()]
    return tuple(found)


class CommandLine:
    """A llama-server command, to read and to edit.

    llama.cpp applies config.ini, then variables, then flags. The last value of a setting wins.
    """

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], ini: Ini = ()) -> None:
        start = _launcher_length(argv)
        self.launcher = tuple(argv[:start])
        self.args = list(argv[start:])
        self.ini = ini
        self.env_words = _read_env_words(self.launcher)
        self.env: Mapping[str, str] = env
        if changes := self.env_words.changes:
            self.env = {k: v for k, v in {**env, **changes}.items() if v is not None}

    @property
    def argv(self) -> tuple[str, ...]:
        return (*self.launcher, *self.args)

    @property
    def bare_launcher(self) -> tuple[str, ...]:
        """The launcher without the words that change variables, so that a caller can set them."""
        return tuple(w for i, w in enumerate(self.launcher) if i not in self.env_words.positions)

    @property
    def program(self) -> str:
        """The word that names the server or its wrapper: `llama` in `nice llama serve`."""
        has_subcommand = len(self.launcher) > 1 and self.launcher[-1] in _SUBCOMMANDS
        return self.launcher[-2 if has_subcommand else -1]

    @property
    def names_llama_server(self) -> bool:
        """Whether the program has one of llama.cpp's own names. A fork may have any other."""
        return _server_name_end(self.launcher) is not None

    @property
    def has_wrapper(self) -> bool:
        """Whether anything but numactl, env and their like stands before the program."""
        before = takewhile(self.program.__ne__, self.bare_launcher)
        return not all(map(_is_prefix_word, before))

    @property
    def barrier(self) -> str | None:
        """A program in the launcher that the proxy's flags or socket would not get through."""
        names = [Path(word).name for word in self.launcher]
        if names[0] in ("sh", "bash", "zsh") and self.argv[1:2] in (("-c",), ("-lc",)):
            return f"{names[0]} -c"
        return next((name for name in names if name in _RUNS_ELSEWHERE), None)

    @property
    def model_preset(self) -> str:
        """The flag that stands for a whole model, like --gpt-oss-20b-default, or ""."""
        return next(filter(_MODEL_PRESET.fullmatch, map(spelling, self.args)), "")

    def values(self, flag: Flag) -> list[str]:
        """Return every value that a setting is given, in order. A switch's are "on" and "off"."""
        return [*self.ini_values(flag), *self._variable_values(flag), *self._flag_values(flag)]

    def ini_values(self, flag: Flag) -> list[str]:
        """Return the values that config.ini gives a setting, by a flag's name or its variable."""
        found = []
        for key, value in self.ini:
            spelt = {f"-{key}", f"--{key}"}
            is_negated = not spelt.isdisjoint(flag.negations)
            if not (is_negated or key == flag.variable or spelt.intersection(flag.spellings)):
                continue
            if flag.takes_value:
                found.append(value)
            else:  # a switch that has no negation is turned on by any value
                found.append("on" if not flag.negations or is_on(value) != is_negated else "off")
        return found

    def get(self, flag: Flag) -> str | None:
        """Return the value that wins."""
        return next(reversed(self.values(flag)), None)

    def number(self, flag: Flag) -> int | None:
        value = self.get(flag) or ""
        return int(value) if re.fullmatch(r"-?[0-9]{1,19}", value) else None

    def items(self, flag: Flag) -> list[str]:
        """Return the comma-separated parts of the value that wins."""
        return _comma_separated(self.get(flag) or "")

    def all_items(self, flag: Flag) -> list[str]:
        """Return the comma-separated parts of all values, for a flag whose repeats add up."""
        return _comma_separated(",".join(self.values(flag)))

    def has(self, *flags: Flag) -> bool:
        """Return whether any of these has a value or, if it is a switch, is on."""
        return any(
            self.get(flag) is not None if flag.takes_value else self.get(flag) == "on"
            for flag in flags
        )

    def is_written(self, flag: Flag) -> bool:
        """Return whether the flag stands among the arguments themselves."""
        return bool(self._positions(flag))

    def lacks_value(self, flag: Flag) -> bool:
        following = (self.args[i + 1 : i + 2] or ["--"] for i in self._positions(flag))
        return flag.takes_value and any(words[0].startswith("--") for words in following)

    def remove(self, *flags: Flag) -> None:
        """Take flags out of the arguments. Variables and config.ini may still set them."""
        for flag in flags:
            for i in reversed(self._positions(flag)):
                del self.args[i : i + 1 + flag.takes_value]

    def set(self, flag: Flag, *value: str) -> None:
        self.remove(flag)
        self.args += [flag.spellings[0], *value]

    def weight_files(self, *flags: Flag) -> list[Path]:
        """Return every shard of the given files; by default of model, draft and projector."""
        names: list[str | None] = []
        for flag in flags or (MODEL, DRAFT_MODEL, PROJECTOR):
            # With a download, --model only says where the file is to be kept.
            if not (flag is MODEL and self.has(HF_REPO, MODEL_URL)):
                names.append(self.get(flag))
            if flag is MODEL:
                names += self.all_items(SHARD)
        return list(dict.fromkeys(shard for name in names if name for shard in _shards(name)))

    def cache_settings(self) -> list[Option]:
        """Return each config.ini key, variable and flag that may change the KV cache's contents."""
        variables = [
            (name, value)
            for name, value in sorted(self.env.items())
            if name.startswith(("LLAMA_", "GGML_"))
        ]
        given = [Option(name, (value,)) for name, value in (*self.ini, *variables)]
        return [o for o in (*given, *split_options(self.args)) if not _is_cache_neutral(o.flag)]

    def _positions(self, flag: Flag) -> list[int]:
        spellings = flag.spellings + flag.negations
        return [i for i, word in enumerate(self.args) if spelling(word) in spellings]

    def _flag_values(self, flag: Flag) -> Iterator[str]:
        for i in self._positions(flag):
            if flag.takes_value:
                yield from self.args[i + 1 : i + 2]
            else:
                yield "off" if spelling(self.args[i]) in flag.negations else "on"

    def _variable_values(self, flag: Flag) -> list[str]:
        if flag.variable is None:
            return []
        if flag.negations and flag.variable.replace("LLAMA_ARG_", "LLAMA_ARG_NO_") in self.env:
            return ["off"]
        value = self.env.get(flag.variable, self.env.get(flag.former_variable or ""))
        if value is None:
            return []
        if flag.takes_value:
            return [value]
        return ["on"] if is_on(value) else ["off"] if flag.negations else []


def split_options(args: Sequence[str]) -> list[Option]:
    """Group arguments into flags and their values. Words before any flag get the flag ""."""
    groups: list[list[str]] = [[""]]
    for word in args:
        if is_flag(word):
            groups.append([spelling(word)])
        else:
            groups[-1].append(word)
    return [Option(flag, tuple(values)) for flag, *values in groups if flag or values]


def is_flag(word: str) -> bool:
    """Return whether a word looks like a flag. A negative number does not."""
    return bool(_FLAG_WORD.match(word))


def spelling(word: str) -> str:
    """Return a flag as llama.cpp reads it: --ctx_size is --ctx-size."""
    return word.replace("_", "-") if word.startswith("--") else word


def is_on(value: str) -> bool:
    return value.lower() in ("1", "on", "true", "enabled")


def is_llama_server(word: str) -> bool:
    """Return whether a word names a program like llama-server or llama-server-vulkan."""
    name = word.rpartition("/")[2]
    is_data = name.endswith((".log", ".json", ".gguf")) or is_assignment(word)
    return name.startswith("llama-server") and " " not in name and not is_data


def _server_name_end(words: Sequence[str]) -> int | None:
    """Return the position just after `llama-server` or `llama serve`."""
    for i, word in enumerate(words):
        if is_llama_server(word):
            return i + 1
        if i and word in _SUBCOMMANDS and words[i - 1].rpartition("/")[2] == "llama":
            return i + 1
    return None


def _launcher_length(argv: Sequence[str]) -> int:
    """Return where the server's own arguments begin: at the second -m of `numactl -m 0 X -m a`."""
    if (end := _server_name_end(argv)) is not None:
        return end
    program = 0
    if Path(argv[0]).name in _PREFIX_PROGRAMS:
        skipped = _read_env_words(argv).positions
        others = (i for i, word in enumerate(argv) if not (i in skipped or _is_prefix_word(word)))
        program = next(others, 0)
    end = next((i for i in range(program + 1, len(argv)) if argv[i].startswith("-")), len(argv))
    runs_module = argv[program].endswith(("python", "python3")) and end == program + 1
    return end + 2 if runs_module and list(argv[end : end + 1]) == ["-m"] else end


def _is_prefix_word(word: str) -> bool:
    return bool(_PREFIX_ARGUMENT.fullmatch(word)) or Path(word).name in _PREFIX_PROGRAMS


def _read_env_words(words: Sequence[str]) -> EnvWords:
    changes: dict[str, str | None] = {}
    positions: set[int] = set()
    clears_all = is_env_option = False
    for i, word in enumerate(words):
        if i in positions:  # the name after -u
            continue
        if is_assignment(word):
            name, value = word.split("=", 1)
            changes[name] = value
            positions.add(i)
        elif is_env_option and (unset := _UNSET_OPTION.fullmatch(word)):
            changes[unset["name"] or "".join(words[i + 1 : i + 2])] = None
            positions.update([i] if unset["name"] else [i, i + 1])
        clears_all |= is_env_option and word in ("-", "-i", "--ignore-environment")
        is_env_option = Path(word).name == "env" or (is_env_option and word.startswith("-"))
    return EnvWords(changes, frozenset(positions), clears_all)


def _is_cache_neutral(name: str) -> bool:
    """`name` is a flag, a key of config.ini or a variable."""
    if name.startswith("LLAMA_ARG_"):
        name = name.removeprefix("LLAMA_ARG_").lower().replace("_", "-")
    return bool(_CACHE_NEUTRAL.fullmatch(name.lstrip("-")) or _CACHE_NEUTRAL_VARIABLE.search(name))


def _comma_separated(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _shards(name: str) -> list[Path]:
    """Return all files of a model that is split as NAME-00001-of-00003.gguf."""
    if not (match := _SHARD_NUMBER.search(name)):
        return [Path(name)]
    stem, count = name[: match.start()], match[1]
    return [Path(f"{stem}-{n:05}-of-{count}.gguf") for n in range(1, int(count) + 1)]
