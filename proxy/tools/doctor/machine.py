"""The cards that a configuration uses, as hardware."""

from collections.abc import Mapping

from proxy.catalog.memory import devices_of, model_devices
from proxy.catalog.models import Catalog, Deployment
from proxy.gpu.sensors import Sensors
from proxy.gpu.sysfs import INTEL
from proxy.llama import flags
from proxy.llama.devices import canonical, family_and_number, is_cpu, is_rpc


def local_cards(deployment: Deployment) -> list[str]:
    return [card for card in deployment.cards if not (is_cpu(card) or is_rpc(card))]


def family(card: str) -> str:
    return family_and_number(card)[0]


def splits_tensors(deployment: Deployment) -> bool:
    """Return whether its cards work on each layer together, and so copy much between them."""
    mode = deployment.command_line().get(flags.SPLIT_MODE) if deployment.is_llama else None
    return mode in ("tensor", "row")


class Machine:
    """One reading of the hardware behind the cards that a catalog claims. Making it blocks."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self.listed = catalog.devices
        self.in_same_cards = set(map(canonical, catalog.config.same_cards))
        self.deployments = [d for model in catalog.models.values() for d in model.all_deployments]
        claimed = {card for deployment in self.deployments for card in local_cards(deployment)}
        self.claimed = [card for card in catalog.cards if card in claimed]
        sensors = Sensors(catalog.cards, catalog.env, catalog.devices)
        self.host = sensors.host
        self.hardware = sensors.hardware
        self.readings = sensors.read()
        self.unmatched = [card for card in self.claimed if card not in self.hardware]
        # By PCI address. Intel's cards are left out, because they misreport their links.
        self.vendors = {at: vendor for at, vendor in self.host.gpus().items() if vendor != INTEL}
        # The addresses to check, and what to call each. An unmatched name may be any card.
        self.labels = {address: address for address in self.vendors} if self.unmatched else {}
        self.labels |= {
            card.address: f"{name} ({card.address})"
            for name, card in self.hardware.items()
            if name in claimed
        }

    def is_software(self, card: str) -> bool:
        return card in self.listed and self.listed[card].description.startswith("llvmpipe")

    def splits(self) -> Mapping[tuple[str, ...], bool]:
        """Return each set of cards that a model runs across, and whether any splits tensors."""
        found: dict[tuple[str, ...], bool] = {}
        for deployment in self.deployments:
            cards = tuple(sorted(local_cards(deployment)))
            if deployment.is_auto:  # its cards are only those that it may choose from
                continue
            # A draft on a second card is no split.
            devices = devices_of(deployment, self._catalog) if deployment.is_llama else None
            used = cards if devices is None else model_devices(deployment, devices)
            if len(used) > 1 and len(cards) > 1:
                found[cards] = found.get(cards, False) or splits_tensors(deployment)
        return found
