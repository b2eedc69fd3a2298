"""The cards that a configuration uses, as hardware."""

from collections.abc import Mapping

from proxy.catalog.models import Catalog, Deployment
from proxy.gpu.sensors import Sensors
from proxy.gpu.sysfs import INTEL
from proxy.llama.devices import canonical, family_and_number, is_cpu, is_remote
from proxy.tools.doctor import options


def local_cards(deployment: Deployment) -> list[str]:
    return [card for card in deployment.cards if not (is_cpu(card) or is_remote(card))]


def family(card: str) -> str:
    return family_and_number(card)[0]


class Box:
    def __init__(self, catalog: Catalog) -> None:
        self.listed = catalog.devices
        self.settled = set(map(canonical, catalog.config.same_cards))
        self.deployments = [d for m in catalog.models.values() for d in m.deployments]
        claimed = {card for deployment in self.deployments for card in local_cards(deployment)}
        self.claimed = [card for card in catalog.cards if card in claimed]
        probe = Sensors(catalog.cards, listed=catalog.devices)
        self.host = probe.host
        self.hardware = probe.hardware
        self.readings = probe.read()
        self.unmatched = [card for card in self.claimed if card not in self.hardware]
        # An unmatched name may be any of the machine's cards. Intel's misreport their links.
        self.vendors = {at: vendor for at, vendor in self.host.gpus().items() if vendor != INTEL}
        self.labels = {address: address for address in self.vendors} if self.unmatched else {}
        self.labels |= {
            card.address: f"{name} ({card.address})"
            for name, card in self.hardware.items()
            if name in claimed
        }

    def is_software(self, card: str) -> bool:
        return card in self.listed and self.listed[card].description.startswith("llvmpipe")

    def spans(self) -> Mapping[tuple[str, ...], bool]:
        """Each set of cards that one model runs across, and whether some model splits tensors."""
        spans: dict[tuple[str, ...], bool] = {}
        for deployment in self.deployments:
            used, by_tensor = local_cards(deployment), False
            cards = tuple(sorted(used))
            if deployment.is_llama:
                line = deployment.command_line()
                used = options.devices(line, options.MAIN, used)
                by_tensor = options.splits_tensors(line)
            if len(used) > 1 and len(cards) > 1:
                spans[cards] = spans.get(cards, False) or by_tensor
        return spans
