"""A variant as configuration."""

from typing import Any

import yaml

from proxy.config.schema import Config
from proxy.tools.sweep.variants import Variant


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, "|" if "\n" in data else None)


_Dumper.add_representer(str, _Dumper.represent_str)


def as_configuration(variant: Variant, original: Config) -> str:
    """The keys to replace. They make a valid file on their own too."""
    name, settings, mask = variant.model.name, variant.model.settings, variant.model.secrets.mask
    places = settings.groups or []
    entry: dict[str, Any] = {}
    if settings.groups is not None:
        entry["groups"] = [
            {"group": place.group, "args": mask(place.args)} if place.args else place.group
            for place in places
        ]
    if settings.env or original.models[name].env:
        entry["env"] = {key: mask(value) for key, value in settings.env.items()}
    entry["cmd"] = mask(settings.cmd or "") + "\n"
    groups = {p.group: variant.config.groups[p.group].model_dump(exclude_none=True) for p in places}
    text = "".join(
        yaml.dump(part, Dumper=_Dumper, sort_keys=False, default_flow_style=flow, width=1000)
        for part, flow in (({"groups": groups}, None), ({"models": {name: entry}}, False))
        if all(part.values())
    )
    notes = ["# Replace these keys in your configuration, and keep the model's others.\n"]
    if "***" in text:
        notes.append("# Put your secrets back in place of ***.\n")
    return "".join(notes) + text
