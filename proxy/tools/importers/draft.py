"""A configuration on its way in, and how it is written out."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import yaml

from proxy.config.document import json_value
from proxy.text import some_of

_ORDER = ("api_keys", "groups", "fragments", "models", "pools")


@dataclass
class Draft:
    source: str  # the program that the file was written for
    ran_together: Callable[[str, str], bool]
    settings: dict[str, Any] = field(default_factory=dict)
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    persistent: set[str] = field(default_factory=set)  # to pin, where that blocks no other model
    rejected: dict[str, dict[str, Any]] = field(default_factory=dict)
    _notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def note(self, subject: str, text: str) -> None:
        if subject not in self._notes[text]:
            self._notes[text].append(subject)

    def note_dropped(self, subject: str, keys: Iterable[str]) -> None:
        if dropped := ", ".join(keys):
            self.note(subject, f"dropped, as there is no such setting here: {dropped}")

    def notes(self) -> list[str]:
        """One line for each remark, naming all that it concerns."""
        return [f"{', '.join(subjects)}: {text}" for text, subjects in self._notes.items()]

    def holders(self) -> dict[str, str]:
        """The model behind each name."""
        return {n: name for name, m in self.models.items() for n in (name, *m.get("aliases", ()))}

    def render(self) -> str:
        settings = self.settings | {"models": self.models}
        sections = []
        for key in _ORDER:
            if key == "models":
                entries = [_dump({"models": {name: model}}) for name, model in self.models.items()]
                sections.append("models:\n" + "\n".join(e.partition("\n")[2] for e in entries))
            elif settings.get(key):
                sections.append(_dump({key: settings[key]}))
        if self.rejected:
            heading = f"Left out, to be mended by hand: {some_of(map(ascii, self.rejected))}\n"
            lines = (heading + _dump({"models": self.rejected})).splitlines()
            sections.append("".join(f"# {line}\n" for line in lines))
        return "\n".join(sections)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> yaml.ScalarNode:
        style = None
        if "\n" in text:
            style = "|"
        elif json_value(text) is not text or re.search(r"^\$|['#]", text):
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), style)

    def items(self, items: list[Any]) -> yaml.SequenceNode:
        is_short = all(isinstance(item, str) for item in items) and len(str(items)) < 70
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_short)


_Dumper.add_representer(str, _Dumper.text)
_Dumper.add_multi_representer(str, _Dumper.text)
_Dumper.add_representer(list, _Dumper.items)


def _dump(data: dict[str, Any]) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)
