"""A model's tensors, gathered from its shards."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from proxy.llama.gguf import Header, read_layout

_IN_A_LAYER = re.compile(r"blk\.(\d+)\.(\w+)")


@dataclass(frozen=True)
class Weights:
    header: Header
    tensor_bytes: Mapping[str, int]

    @classmethod
    def read(cls, shards: Sequence[Path]) -> "Weights":
        """Raises DealerError."""
        layouts = [read_layout(shard) for shard in shards]
        sizes = {name: size for layout in layouts for name, size in layout.tensor_bytes.items()}
        return cls(layouts[0].header, sizes)

    @cached_property
    def layers(self) -> dict[int, dict[str, str]]:
        """For each layer its tensors' names, and what each is, such as attn_k."""
        layers: dict[int, dict[str, str]] = {}
        for name in self.tensor_bytes:
            if match := _IN_A_LAYER.match(name):
                layers.setdefault(int(match[1]), {})[name] = match[2]
        return layers

    @property
    def own_layers(self) -> int:
        """Without those at the end that only multi-token prediction loads."""
        return (self.header.block_count or 0) - (self.header.number("nextn_predict_layers") or 0)

    @property
    def is_encoder(self) -> bool:
        return self.header.value("attention.causal") is False

    @property
    def output_tensor(self) -> str | None:
        """Without a tensor of its own, the output layer is a second copy of the embeddings."""
        names = ("output.weight",) if self.is_encoder else ("output.weight", "token_embd.weight")
        return next((name for name in names if name in self.tensor_bytes), None)

    @property
    def active_experts(self) -> float:
        """The part of the experts that one token passes through."""
        used, count = self.header.number("expert_used_count"), self.header.number("expert_count")
        return used / count if used and count else 1
