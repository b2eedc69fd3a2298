"""Card names, and how a visibility mask renumbers them."""

import re
from collections.abc import Callable, Mapping

from proxy.llama.flags import Problem

# Stands for every local card, where the proxy cannot tell which ones a command uses.
ALL_CARDS = "all"
# Makes this many virtual cards out of the real ones, in CUDA and ROCm builds.
VIRTUAL_CARDS_VARIABLE = "GGML_CUDA_DEVICES"

# For each family of cards, the masks that apply one after the other. Within one step, the first
# variable that is set counts.
_MASKS = {
    "ROCm": (("ROCR_VISIBLE_DEVICES",), ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")),
    "CUDA": (("CUDA_VISIBLE_DEVICES",),),
    "Vulkan": (("GGML_VK_VISIBLE_DEVICES",),),
    "MUSA": (("MUSA_VISIBLE_DEVICES",),),
    "SYCL": (),
}
# These also renumber cards, but only the driver knows how.
_REORDERING = {
    "CUDA_DEVICE_ORDER": ("CUDA",),
    VIRTUAL_CARDS_VARIABLE: ("CUDA", "ROCm"),
    "MESA_VK_DEVICE_SELECT": ("Vulkan",),
    "DRI_PRIME": ("Vulkan",),
    "ONEAPI_DEVICE_SELECTOR": ("SYCL",),
    "ZE_AFFINITY_MASK": ("SYCL",),
}
MASK_VARIABLES = (
    *dict.fromkeys(name for steps in _MASKS.values() for step in steps for name in step),
    *_REORDERING,
)
_FAMILIES = {name.lower(): name for name in (*_MASKS, "CPU", "RPC")}
_MOST_CARDS = 64


def canonical(card: str) -> str:
    """Return a card's name in its usual case. llama.cpp ignores case, so claims must too."""
    family, number = family_and_number(card)
    return card.lower() if number is None else f"{family}{number}"


def family_and_number(card: str) -> tuple[str, int | None]:
    """Split ROCm2 into ("ROCm", 2). A name of another form has no number."""
    match = re.fullmatch(r"([A-Za-z]+)([0-9]+)", card)
    if not match:
        return card, None
    return _FAMILIES.get(match[1].lower(), match[1].upper()), int(match[2])


def is_cpu(card: str) -> bool:
    return family_and_number(card)[0] == "CPU"


def is_rpc(card: str) -> bool:
    """Return whether a card is an RPC server's, written host:port or host:port/N."""
    return ":" in card


def endpoint(card: str) -> str:
    """Return the host:port of an RPC card. A local card's name is returned as it is."""
    return card.partition("/")[0]


def visible_ids(family: str, env: Mapping[str, str]) -> list[str] | None:
    """Return the driver's indices or UUIDs of the cards that `env` shows; None without a mask."""
    ids: list[str] | None = None
    for step in _MASKS.get(family, ()):
        masks = [env[name] for name in step if name in env]
        # ROCm's versions disagree on whether an empty mask hides every card or none.
        mask = next((m for m in masks if m or family != "ROCm"), None)
        if mask is None:
            continue
        chosen = []
        for item in mask.replace(",", " ").split():
            if item.startswith("-") or (
                ids is not None and item.isdigit() and int(item) >= len(ids)
            ):
                break  # drivers ignore everything from the first invalid index on
            chosen.append(ids[int(item)] if ids is not None and item.isdigit() else item)
        ids = chosen
    return ids


class HiddenCardError(ValueError):
    """A model's own mask hides the card."""


class Numbering:
    """Translates between the proxy's card names and those that one model's process sees."""

    def __init__(
        self,
        proxy_env: Mapping[str, str],
        model_env: Mapping[str, str],
        number_of_uuid: Callable[[str, str], int | None] = lambda family, uuid: None,
    ) -> None:
        """`number_of_uuid` gives the proxy's number for a card of a family, if that is known."""
        self.masked_families: list[str] = []
        self._views: dict[str, tuple[list[str], list[str]]] = {}  # the proxy's ids, the model's
        self._reordered_by = {
            family: name
            for name, families in _REORDERING.items()
            for family in families
            if model_env.get(name) != proxy_env.get(name)
        }
        for family in _MASKS:
            ours, theirs = visible_ids(family, proxy_env), visible_ids(family, model_env)
            if theirs == ours:
                continue
            every = [str(n) for n in range(_MOST_CARDS)]
            ours = every if ours is None else ours
            if theirs is None:  # an empty mask has lifted the proxy's
                theirs = every
            else:
                self.masked_families.append(family)
            for i, id_ in enumerate(theirs):
                if not id_.isdigit() and (number := number_of_uuid(family, id_)) is not None:
                    theirs[i] = ours[number]
            self._views[family] = ours, theirs

    def visible(self, family: str) -> list[str]:
        """Return the model's own names for the cards that its mask leaves."""
        return [f"{family}{n}" for n in range(len(self._views[family][1]))]

    def to_proxy(self, card: str) -> list[str] | None:
        """Return the cards that the model's name may mean; None if that cannot be known."""
        family, number = family_and_number(card)
        if family in self._reordered_by:
            return None
        if family not in self._views or number is None:
            return [canonical(card)]
        ours, theirs = self._views[family]
        if number >= len(theirs):
            raise ValueError(f"the mask in its env leaves no {card}; it renumbers cards from 0")
        same = [f"{family}{n}" for n, id_ in enumerate(ours) if id_ == theirs[number]]
        if not same and all(id_.isdigit() for id_ in (*ours, *theirs)):
            raise ValueError(f"its {card} is hidden from the proxy by the proxy's own mask")
        return same or None

    def warning(self, card: str) -> Problem:
        """Return why `to_proxy` cannot tell which card this is."""
        if name := self._reordered_by.get(family_and_number(card)[0]):
            return Problem(f"its {name} renumbers the cards", "set that for the proxy instead")
        return Problem(
            "a mask by UUID cannot be matched to a card", "use --device in place of the mask"
        )

    def to_model(self, card: str) -> str:
        """Return the model's name for one of the proxy's cards. Raises ValueError."""
        family, number = family_and_number(card)
        if family in self._reordered_by:
            raise ValueError(str(self.warning(card)))
        if family not in self._views or number is None:
            return card
        ours, theirs = self._views[family]
        if number < len(ours) and ours[number] in theirs:
            return f"{family}{theirs.index(ours[number])}"
        if set(theirs) <= set(ours) or all(id_.isdigit() for id_ in (*ours, *theirs)):
            raise HiddenCardError(f"the mask in its env does not show {card}; groups need no mask")
        raise ValueError(str(self.warning(card)))
