"""The stand-in's slots: prompt caching, slot files and the calls that the KV store makes.

It follows today's llama-server with its default flags. A request reuses what it shares with its
slot, and sends every idle slot to a RAM cache, unless that is off. A token is a word.
"""

import json
import struct
import zlib
from collections import deque
from dataclasses import dataclass, field
from itertools import count

CONTEXT = 4096
_STATE_BYTES_PER_TOKEN = 16
_MOST_CHARACTERS = 100_000


@dataclass
class Slot:
    id: int
    tokens: list = field(default_factory=list)
    task: int | None = None
    requests: int = 0  # that are using it
    processed: int = 0

    def status(self):
        status = {"id": self.id, "n_ctx": CONTEXT, "is_processing": self.requests > 0}
        if self.task is not None:
            status |= {"id_task": self.task, "n_prompt_tokens": len(self.tokens)}
            status["n_prompt_tokens_processed"] = self.processed
        return status


class Generation:
    """One request's use of a slot, as a `with` block."""

    def __init__(self, slot, task, prompt, may_reuse):
        self.slot = slot
        self.cache_n = min(_shared(slot.tokens, prompt), max(0, len(prompt) - 1)) * may_reuse
        self.prompt_n = len(prompt) - self.cache_n
        slot.tokens, slot.task, slot.processed = list(prompt), task, 0

    def __enter__(self):
        self.slot.requests += 1
        return self

    def __exit__(self, *_):
        self.slot.requests -= 1

    def add_reply(self, words):
        self.slot.tokens += tokenize(" ".join(words))[:-1]

    def timings(self):
        counts = {"cache_n": self.cache_n, "prompt_n": self.prompt_n}
        return counts | {"prompt_ms": 10.0 * self.prompt_n, "prompt_per_second": 100.0}


class Slots:
    def __init__(self, number, folder, has_ram_cache):
        """`folder` is the value of --slot-save-path, or None."""
        self.slots = [Slot(n) for n in range(number)]
        self.folder = folder
        self.tasks = count()
        self.parked = deque(maxlen=100 if has_ram_cache else 0)

    def props(self):
        """What the KV store reads of /props. Any file that does not change will do as weights."""
        settings = {"n_ctx": CONTEXT}
        return {
            "model_path": __file__,
            "total_slots": len(self.slots),
            "default_generation_settings": settings,
        }

    def status(self):
        return [slot.status() for slot in self.slots]

    def generate(self, fields):
        prompt = _prompt(fields)
        if is_chosen := isinstance(fields.get("id_slot"), int) and fields["id_slot"] >= 0:
            slot = self.slots[fields["id_slot"] % len(self.slots)]
        else:
            slot = max(self.slots, key=lambda s: (-s.requests, _shared(s.tokens, prompt)))
        if self.parked.maxlen:
            self._use_ram_cache(slot, prompt, is_chosen)
        return Generation(slot, next(self.tasks), prompt, fields.get("cache_prompt", True))

    def answer(self, path, query, body):
        """Return the status and JSON for one of the KV store's calls, or None for any other."""
        if path.startswith("/slots/"):
            slot = self.slots[int(path.removeprefix("/slots/")) % len(self.slots)]
            return self._act(query["action"], slot, json.loads(body).get("filename"))
        if path == "/tokenize" and b'"add_special"' in body:
            return 200, {"tokens": tokenize(json.loads(body)["content"])}
        if path == "/completion" and b'"id_slot"' in body:
            with self.generate(json.loads(body)) as generation:
                return 200, _prediction(generation)
        return None

    def _use_ram_cache(self, slot, prompt, is_chosen):
        """The real server does not look in it for a request that names an empty slot."""
        if 2 * _shared(slot.tokens, prompt) < len(slot.tokens) or not (slot.tokens or is_chosen):
            self.parked.append(slot.tokens)
            fair = [tokens for tokens in self.parked if 4 * _shared(tokens, prompt) >= len(tokens)]
            best = max(fair, key=lambda tokens: _shared(tokens, prompt), default=[])
            if _shared(best, prompt) > _shared(slot.tokens, prompt):
                self.parked.remove(best)
                slot.tokens = best
        for other in self.slots:
            if other is not slot and other.tokens and not other.requests:
                self.parked.append(other.tokens)
                other.tokens = []

    def _act(self, action, slot, filename):
        if not self.folder:
            return 501, {"error": {"code": 501, "message": "no --slot-save-path"}}
        if action == "save":
            size = (self.folder / filename).write_bytes(_slot_file(slot.tokens))
            return 200, {"n_saved": len(slot.tokens), "n_written": size}
        slot.tokens = []
        if action == "restore":
            try:
                data = (self.folder / filename).read_bytes()
                (length,) = struct.unpack_from("<I", data, 8)
                slot.tokens = list(struct.unpack_from(f"<{length}I", data, 12))
            except (OSError, struct.error):
                return 400, {"error": {"code": 400, "message": "Unable to restore slot"}}
        return 200, {"n_restored": len(slot.tokens)}


def tokenize(text):
    return [zlib.crc32(word.encode(errors="replace")) for word in text.split()]


def _prompt(fields):
    if isinstance(prompt := fields.get("prompt"), list):
        return prompt
    messages = [m for m in fields.get("messages") or () if isinstance(m, dict)]
    texts = [fields.get("system") or prompt, *(message.get("content") for message in messages)]
    return tokenize(" ".join(str(text or "")[:_MOST_CHARACTERS] for text in texts))


def _shared(one, other):
    pairs = enumerate(zip(one, other, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(one), len(other)))


def _prediction(generation):
    """A prediction that depends on every token in the slot."""
    seed = zlib.crc32(repr(generation.slot.tokens).encode())
    candidates = [{"id": seed + n, "logprob": -1.0 - n} for n in range(10)]
    timings = generation.timings()
    return {"completion_probabilities": [{"top_logprobs": candidates}], "timings": timings}


def _slot_file(tokens):
    """A file in today's layout, with a checkpoint every 100 tokens and one near the end."""
    header = b"qsgg" + struct.pack(f"<II{len(tokens)}I", 4, len(tokens), *tokens)
    ends = [*range(100, len(tokens) - 4, 100), max(0, len(tokens) - 4)]
    blobs = struct.pack("<Q64xQQ", 64, 0, 0)
    checkpoints = b"".join(struct.pack("<qii", end, 0, end - 1) + blobs for end in ends)
    state = bytes(_STATE_BYTES_PER_TOKEN * len(tokens))
    return header + state + b"SCKP" + struct.pack("<II", 1, len(ends)) + checkpoints
