"""An imported configuration as plain data, with the notes for the user."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from proxy.text import some_of
from proxy.tools.yaml_text import dump

_SECTIONS = ("api_keys", "groups", "fragments", "models", "pools")


@dataclass
class Draft:
    """What a reader made of a file. Its keys are those of our configuration."""

    source: str  # the program that the file was written for
    ran_together: Callable[[str, str], bool]  # whether that could have two models loaded at once
    settings: dict[str, Any] = field(default_factory=dict)  # the top level, without the models
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    persistent: set[str] = field(default_factory=set)  # to pin, where that blocks no other model
    rejected: dict[str, Any] = field(default_factory=dict)  # models that become a comment
    _notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))

    def note(self, subject: str, text: str) -> None:
        if subject not in self._notes[text]:
            self._notes[text].append(subject)

    def note_dropped(self, subject: str, keys: Iterable[str]) -> None:
        if dropped := ", ".join(keys):
            self.note(subject, f"dropped, as there is no such setting here: {dropped}")

    def notes(self) -> list[str]:
        """Return one line for each note, naming everything that it concerns."""
        return [f"{', '.join(subjects)}: {text}" for text, subjects in self._notes.items()]

    def model_by_name(self) -> dict[str, str]:
        """Return the model behind each name and alias."""
        return {n: name for name, m in self.models.items() for n in (name, *m.get("aliases", ()))}

    def render(self) -> str:
        """Return the YAML, with an empty line between sections and between models."""
        sections = []
        for key in _SECTIONS:
            if key == "models":
                entries = (dump({key: {name: model}}) for name, model in self.models.items())
                sections.append("models:\n" + "\n".join(e.partition("\n")[2] for e in entries))
            elif self.settings.get(key):
                sections.append(dump({key: self.settings[key]}))
        if self.rejected:
            heading = f"Left out, to be fixed by hand: {some_of(map(ascii, self.rejected))}\n"
            lines = (heading + dump({"models": self.rejected})).splitlines()
            sections.append("".join(f"# {line}\n" for line in lines))
        return "\n".join(sections)
