"""Asks llama.cpp how much memory a command needs on each device, without loading it.

llama-server's router starts its children in a *measure role*, in which they plan every buffer,
allocate none, print the sizes and exit. The protocol is internal to llama.cpp; this was written
against f5e6915. Devices have the names that the command itself gives them.
"""

import asyncio
import contextlib
import json
import os
import re
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from proxy.concurrency import in_thread
from proxy.errors import DealerError
from proxy.llama import flags, settings
from proxy.llama.devices import canonical
from proxy.llama.files import file_stamp
from proxy.llama.flags import CommandLine, Flag
from proxy.llama.help import Help
from proxy.llama.log import OutputReader

MEASURE_TIMEOUT = 60
_RPC_ANSWER_TIMEOUT = 2
HOST = "Host"  # the device name for the machine's own memory
_TENSOR_SPLIT_DEVICE = "Meta("  # a tensor split is reported as a single device
_ROLE = {"LLAMA_SERVER_ROUTER_PORT": "1", "LLAMA_SERVER_CHILD_ROLE": "measure"}
_ANSWER = re.compile(r"cmd_child_to_router:state:(.*)")
_FIT_RECORD = re.compile(r'^\{"type":"fit_memory_breakdown".*', re.MULTILINE)
_LOG_PREFIX = re.compile(r"^[\d.]+ [EW] ")
# llama-server binds before it loads. A build that ignores the role therefore stops here.
_UNBINDABLE = "/dev/null/measure.sock"
_MIB = 1 << 20


class MeasureError(DealerError):
    """llama.cpp gave no measurement."""


@dataclass(frozen=True)
class Need:
    """The bytes that a model takes on one device, apart from the driver's own."""

    weights: int = 0
    cache: int = 0  # the KV cache and any recurrent state
    compute: int = 0
    extras: int = 0  # the draft, with its cache and compute buffer, and the projector

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.compute + self.extras

    def __add__(self, other: "Need") -> "Need":
        return Need(
            self.weights + other.weights,
            self.cache + other.cache,
            self.compute + other.compute,
            self.extras + other.extras,
        )

    def part(self, share: float) -> "Need":
        """Return what one card of a split takes. Each has a whole compute buffer."""
        weights, cache = round(self.weights * share), round(self.cache * share)
        return Need(weights, cache, self.compute, round(self.extras * share))


@dataclass(frozen=True)
class Measurement:
    """What a command needs at one context size."""

    context: int  # of all slots together
    needs: Mapping[str, Need]
    sizes: Mapping[str, int]  # of the devices that said


def can_measure(help: Help | None) -> bool:
    """Return whether a binary has the measure role. Any other would take the command as a load."""
    return help is not None and help.knows("--models-memory-margin")


async def measure(line: CommandLine, help: Help | None, devices: Sequence[str]) -> Measurement:
    """Measure a command as it is written, with nothing left out to make it fit.

    `devices` are those that it runs on. Each is opened for a moment, so an RPC server among them
    must have no other client. Raises MeasureError.
    """
    if not can_measure(help):
        raise MeasureError(f"{line.program} is not a llama.cpp build that can measure memory")
    context = ("--ctx-size", str(tokens)) if (tokens := await _own_context(line)) else ()
    answer, _ = await _run(line, "--fit", "off", *context)
    try:
        memory = answer["min"]
        needs = _spread(_needs(memory["devices"]), line, devices)
        sizes = {row["name"]: row["total"] for row in memory["devices"] if row.get("total")}
        context = ("--ctx-size", str(memory["n_ctx"]))
        computes = await _compute_buffers(line, devices, context)
        logits = 0
        for device in needs.keys() & computes.keys():
            logits = max(logits, needs[device].compute - computes[device])
            needs[device] = replace(
                needs[device], compute=min(computes[device], needs[device].compute)
            )
        draft = await _draft(line, devices, context, needs, logits)
        extras = draft, await _projector(line, devices)
        for device, amount in (item for extra in extras for item in extra.items()):
            needs[device] = needs.get(device, Need()) + Need(extras=amount)
        return Measurement(int(memory["n_ctx"]), needs, sizes)
    except (LookupError, TypeError, ValueError) as error:
        raise MeasureError(f"its measurement has an unknown form ({error!r})") from None


def read_loaded(event: Any, devices: Sequence[str]) -> Measurement | None:
    """Read what a server has allocated from the `loaded` event of its /models/sse.

    The event leaves out the draft and the projector. Returns None for any other event.
    """
    try:
        memory = event["data"]["memory"]
        needs = _needs(memory["devices"])
        for name in [name for name in needs if name.startswith(_TENSOR_SPLIT_DEVICE)]:
            needs |= dict.fromkeys(devices, needs.pop(name))  # here it is the fullest card's
        return Measurement(int(memory["n_ctx"]), needs, {})
    except (LookupError, TypeError, ValueError):
        return None


async def is_idle_rpc_server(address: str) -> bool:
    """Return whether an RPC server is free for a measurement.

    It serves one client at a time and leaves others waiting. So this sends it an end of file, which
    an idle server answers by closing the connection.
    """
    host, _, port = address.rpartition(":")
    with contextlib.suppress(OSError, ValueError, OverflowError):
        async with asyncio.timeout(_RPC_ANSWER_TIMEOUT):
            reader, writer = await asyncio.open_connection(host.strip("[]"), int(port))
            with contextlib.closing(writer):
                writer.write_eof()
                return not await reader.read(1)
    return False


async def _own_context(line: CommandLine) -> int | None:
    """Return the context of separate slots under --fit, which gives each the trained length."""
    slots = settings.slots(line)
    if slots.unified or slots.count < 2 or not settings.least_context(line):
        return None
    answer, _ = await _run(line, "--fit", "off")
    return int(answer.get("n_ctx_train", 0)) * slots.count


async def _compute_buffers(
    line: CommandLine, devices: Sequence[str], context: Sequence[str]
) -> dict[str, int]:
    """Return the compute buffers as a server allocates them, where that can be told.

    In f5e6915 the measure role plans logits for a whole microbatch, which a server never keeps:
    512 MiB too much for Gemma. A draft is planned rightly, so the model is measured as its own.
    """
    model = line.get(flags.MODEL)
    if not model or line.has(flags.EMBEDDINGS, flags.RERANK) or settings.moves_tensors(line):
        return {}
    as_draft = ["--spec-type", "draft-simple", "--spec-draft-model", model, "--main-gpu", "0"]
    as_draft += ["--spec-draft-ngl", line.get(flags.GPU_LAYERS) or "all"]
    as_draft += ["--spec-draft-type-k", line.get(flags.KEY_TYPE) or "f16"]
    as_draft += ["--spec-draft-type-v", line.get(flags.VALUE_TYPE) or "f16"]
    plain = CommandLine(line.argv, line.env, line.ini)
    plain.remove(flags.SPEC_TYPE, flags.DRAFT_HF_REPO, flags.DRAFT_OVERRIDE_TENSOR)
    needs = await _second_model(plain, devices, *context, *as_draft)
    return {device: need.compute for device, need in needs.items()}


async def _draft(
    line: CommandLine,
    devices: Sequence[str],
    context: Sequence[str],
    main: Mapping[str, Need],
    logits: int,
) -> dict[str, int]:
    """Return the bytes of the draft, or of the context of the model's own MTP heads.

    `main` has the model's needs, and `logits` the size of its logits for a whole microbatch.
    """
    if not settings.has_draft(line):
        return {}
    has_file = settings.may_load_draft(line)
    if has_file and line.has(flags.DRAFT_DEVICE):
        devices = [canonical(name) for name in line.items(flags.DRAFT_DEVICE) if name != "none"]
    if needs := await _second_model(line, devices, *context):
        # MTP heads in the model's own file are among its weights.
        return {
            name: need.total - (0 if has_file else need.weights) for name, need in needs.items()
        }
    # llama.cpp cannot plan a draft that borrows from the loaded model, as Gemma's and DSpark do.
    # Its compute buffer is taken to be the model's, or for DSpark two sets of such logits.
    weights = Need(weights=await in_thread(_file_bytes, line, flags.DRAFT_MODEL))
    least = 2 * logits if "draft-dspark" in line.all_items(flags.SPEC_TYPE) else 0
    return {
        device: weights.part(share).total + max(least, main.get(device, Need()).compute)
        for device, share in _shares(line, devices or [HOST]).items()
    }


async def _projector(line: CommandLine, devices: Sequence[str]) -> dict[str, int]:
    """Return the projector's weights. llama.cpp plans its compute buffer only during a load."""
    named = canonical(line.get(flags.PROJECTOR_DEVICE) or next(iter(devices), "none"))
    on_host = named in ("none", "cpu") or line.has(flags.NO_PROJECTOR_OFFLOAD)
    amount = await in_thread(_file_bytes, line, flags.PROJECTOR)
    return {HOST if on_host else named: amount} if amount else {}


async def _second_model(line: CommandLine, devices: Sequence[str], *words: str) -> dict[str, Need]:
    """Return the needs of the draft on these devices, or nothing if llama.cpp cannot plan it.

    The measure role leaves a draft out, but --fit logs it as its second record, in whole MiB.
    """
    by_tensor = line.get(flags.SPLIT_MODE) == "tensor"
    placed = ",".join(devices[:1] if by_tensor else devices) or "none"
    words += ("--fit", "on", "--n-gpu-layers", "all", "--log-jsonl", "--spec-draft-device", placed)
    if by_tensor:  # --fit refuses a tensor split, so the whole is planned on one card
        words += ("--split-mode", "layer", "--device", placed, "--tensor-split", "1")
    _, output = await _run(line, *words)
    records = _FIT_RECORD.findall(output)
    if len(records) < 2:
        return {}
    rows = json.loads(records[1])["data"]["rows"]
    needs = _needs(rows, unit=_MIB)
    if by_tensor and placed in needs:
        needs[_TENSOR_SPLIT_DEVICE] = needs.pop(placed)
    return _spread(needs, line, devices)


def _needs(rows: Sequence[Mapping[str, Any]], unit: int = 1) -> dict[str, Need]:
    """Read llama.cpp's rows. Sizes that were cut down to whole units get half a unit back."""
    needs: dict[str, Need] = {}
    for row in rows:
        device = row["name"] if row["kind"] == "device" else HOST
        sizes = (int(row[key]) * unit + unit // 2 for key in ("model", "context", "compute"))
        needs[device] = needs.get(device, Need()) + Need(*sizes)
    return needs


def _spread(needs: dict[str, Need], line: CommandLine, devices: Sequence[str]) -> dict[str, Need]:
    """Divide the one row of a tensor split among its cards."""
    for name in [name for name in needs if name.startswith(_TENSOR_SPLIT_DEVICE)]:
        whole = needs.pop(name)
        needs |= {device: whole.part(share) for device, share in _shares(line, devices).items()}
    return needs


def _shares(line: CommandLine, devices: Sequence[str]) -> dict[str, float]:
    parts = settings.stated_split(line, len(devices)) or [1] * len(devices)
    return {device: part / sum(parts) for device, part in zip(devices, parts, strict=True) if part}


def _file_bytes(line: CommandLine, flag: Flag) -> int:
    return sum(stamp.size for path in line.weight_files(flag) if (stamp := file_stamp(path)))


async def _run(line: CommandLine, *words: str) -> tuple[dict[str, Any], str]:
    """Run the command in the measure role with further flags. Return its answer and its output."""
    quiet = CommandLine(line.argv, line.env)
    quiet.remove(flags.LOG_FILE)  # opening it would empty the log of a running server
    env = {name: value for name, value in line.env.items() if name != flags.LOG_FILE.variable}
    try:
        process = await asyncio.create_subprocess_exec(
            *(*quiet.argv, *words, "--offline", "--host", _UNBINDABLE),
            env=env | _ROLE | {"GGML_NO_BACKTRACE": "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        raise MeasureError(f"{line.program} does not start: {error.strerror}") from None
    try:
        async with asyncio.timeout(MEASURE_TIMEOUT):
            output = b"\n".join(await process.communicate()).decode(errors="replace")
    except TimeoutError:
        raise MeasureError(f"{line.program} did not answer in {MEASURE_TIMEOUT} s") from None
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
    for text in _ANSWER.findall(output):
        with contextlib.suppress(LookupError, TypeError, ValueError):
            if (answer := json.loads(text)["payload"])["result"] == "measured":
                return answer, output
    reader = OutputReader()
    reader.feed(_ANSWER.sub("", output).splitlines())
    cause = next(iter(reader.cause()), f"{line.program} gave no measurement")
    raise MeasureError(_LOG_PREFIX.sub("", cause))
