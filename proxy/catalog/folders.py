"""Finds the GGUF models in a folder tree or a Hugging Face cache, and names them.

A *companion* is a file that belongs to a model and is not one itself: a projector or a draft.
Every function here blocks.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from pathlib import Path

from proxy.errors import DealerError
from proxy.llama import flags
from proxy.llama.files import Stamp, file_stamp
from proxy.llama.flags import CommandLine
from proxy.llama.gguf import Header, UnreadableError, read_header, read_layout
from proxy.llama.help import Help

_SHARD = re.compile(r"-(\d{5})-of-(\d{5})$")
_QUANTISATION = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d|B?FP?(?:16|32)|[MN][XV]FP4)\w*", re.IGNORECASE
)
# What downloaders append to a file's name until it is complete. aria2 keeps a second file instead.
_UNFINISHED = (".part", ".partial", ".incomplete", ".crdownload", ".downloadInProgress", ".aria2")
_DRAFT_KINDS = ("mtp", "dspark", "dflash", "eagle3")
_FILLER_WORDS = {"mmproj", "assistant", "ggml", "model", "gguf", *_DRAFT_KINDS}
_RANK_POOLING = 4  # llama.h, LLAMA_POOLING_TYPE_RANK
_MOST_ENTRIES = 100_000
# Only the tensor table shows that a download is partial, and it lies behind the vocabulary, which
# is slow to read. So one scan reads this much, newest files first, and later scans go on.
_VERIFIED_BYTES_PER_SCAN = 12 << 20


class Kind(Enum):
    """What a GGUF file holds."""

    CHAT = auto()
    EMBEDDING = auto()
    RERANKING = auto()
    PROJECTOR = auto()
    DRAFT = auto()
    OTHER = auto()


@dataclass(frozen=True)
class FoundModel:
    """A model in a folder, with its companions."""

    folder: int  # its folder's place in the list that was scanned
    path: Path  # of the first shard
    kind: Kind
    projector: Path | None = None
    draft: Path | None = None
    draft_type: str | None = None  # for --spec-type
    stamp: Stamp | None = None  # of `path`, so that a scan differs once the file has changed

    def add_files(self, line: CommandLine, help: Help | None) -> None:
        """Complete the folder's command. What that says itself of drafts or projectors stands."""
        line.set(flags.MODEL, str(self.path))
        if self.projector and not line.has(flags.PROJECTOR, flags.NO_PROJECTOR):
            line.set(flags.PROJECTOR, str(self.projector))
        types = help.entries.get(flags.SPEC_TYPE.spellings[0]) if help else None
        can_draft = types is not None and self.draft_type in types.choices
        if can_draft and not line.has(flags.DRAFT_MODEL, flags.SPEC_TYPE):
            line.set(flags.DRAFT_MODEL, str(self.draft))
            line.set(flags.SPEC_TYPE, str(self.draft_type))
        if self.kind is not Kind.CHAT:
            line.set(flags.RERANK if self.kind is Kind.RERANKING else flags.EMBEDDINGS)


@dataclass(frozen=True)
class _File:
    """What is known of one version of a file."""

    stamp: Stamp | None
    header: Header | None = None
    error: str | None = None
    verified: bool = False  # reading it again would tell no more

    @property
    def arrived_ns(self) -> int:
        """When it was last written, even if it was copied with its old dates."""
        return self.stamp.changed_ns if self.stamp else 0


@dataclass(frozen=True)
class Scan:
    """The models of some folders by name, and a note for each file that was left out."""

    models: Mapping[str, FoundModel] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    files: Mapping[Path, _File] = field(default_factory=dict, compare=False, repr=False)

    def headers(self) -> dict[Path, Header | None]:
        """Return the header of each model's file."""
        return {model.path: self.files[model.path].header for model in self.models.values()}


@dataclass(frozen=True)
class _Entry:
    """A whole GGUF: one file, or all the shards of one."""

    folder: int
    path: Path
    place: Path  # the path without a cache's snapshots/REVISION, its shard number and .gguf
    header: Header
    size: int

    @cached_property
    def kind(self) -> Kind:
        header = self.header
        if header.architecture == "clip":
            return Kind.PROJECTOR
        if self.draft_type:
            return Kind.DRAFT
        if not header.block_count or header.metadata.get("general.type", "model") != "model":
            return Kind.OTHER
        if not (header.tensor_count or _SHARD.search(self.path.stem)):
            return Kind.OTHER  # only a vocabulary, as in llama.cpp's own models folder
        pooling = header.number("pooling_type")
        if pooling == _RANK_POOLING:
            return Kind.RERANKING
        if pooling or header.value("attention.causal") is False:
            # Older conversions of rerankers state no pooling, and look like any encoder.
            return Kind.RERANKING if "rerank" in self.place.name.lower() else Kind.EMBEDDING
        return Kind.CHAT

    @property
    def draft_type(self) -> str | None:
        """Return the --spec-type of a draft. llama.cpp's convention puts it first in the name."""
        architecture = self.header.architecture
        by_architecture = "mtp" if architecture.endswith("assistant") else architecture
        kinds = (self.place.name.partition("-")[0].lower(), by_architecture)
        return next((f"draft-{kind}" for kind in kinds if kind in _DRAFT_KINDS), None)

    def can_serve(self, model: "_Entry") -> bool:
        """Return False for a projector whose output is not as wide as the model's input."""
        keys, width = self.header.metadata, model.header.number("embedding_length")
        # Converters that set no general.type wrote another width under this key.
        own = keys.get("general.type") == "mmproj" and keys.get("clip.vision.projection_dim")
        return not (own and width) or own == width

    @cached_property
    def words(self) -> tuple[str, ...]:
        """Return the words of its name that say which model it is or belongs to."""
        words = re.findall(r"[a-z0-9]+", _QUANTISATION.sub("", self.place.name).lower())
        return tuple(word for word in words if word not in _FILLER_WORDS)


def scan_folders(folders: Sequence[Path], previous: Scan | None = None) -> Scan:
    """Look through the folders. Files that `previous` knows unchanged are not read again."""
    notes: list[str] = []
    folder_of: dict[Path, int] = {}
    for index, folder in enumerate(folders):
        for path in _gguf_paths(folder.absolute(), notes):
            folder_of.setdefault(path, index)
    files = _read_files(list(folder_of), previous.files if previous else {})
    entries = _whole_entries(folder_of, files, notes)
    by_kind = defaultdict(list)
    for entry in entries:
        by_kind[entry.kind].append(entry)
    notes += [f"{entry.path} is not a language model" for entry in by_kind[Kind.OTHER]]
    served = [*by_kind[Kind.CHAT], *by_kind[Kind.EMBEDDING], *by_kind[Kind.RERANKING]]
    projectors = _attach(by_kind[Kind.PROJECTOR], served, notes)
    drafts = _attach(by_kind[Kind.DRAFT], by_kind[Kind.CHAT], notes)
    models = {}
    for name, entry in sorted(zip(_names(served), served, strict=True), key=lambda pair: pair[0]):
        projector, draft = projectors.get(entry.path), drafts.get(entry.path)
        models[name] = FoundModel(
            entry.folder,
            entry.path,
            entry.kind,
            projector.path if projector else None,
            draft.path if draft else None,
            draft.draft_type if draft else None,
            files[entry.path].stamp,
        )
    return Scan(models, tuple(notes), files)


def _gguf_paths(root: Path, notes: list[str]) -> Iterator[Path]:
    """List the GGUF files under a folder. Links to folders are followed, each folder once."""

    def unreadable(error: OSError) -> None:
        notes.append(f"cannot read {error.filename}: {error.strerror}")

    visited, entries = set(), 0
    for folder, subfolders, names in os.walk(root, onerror=unreadable, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            subfolders.clear()
            continue
        visited.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        entries += len(subfolders) + len(names)
        if entries > _MOST_ENTRIES:
            notes.append(f"{root} holds over {_MOST_ENTRIES:,} files; the rest were not looked at")
            return
        unfinished = {name.rpartition(".")[0] for name in names if name.endswith(_UNFINISHED)}
        for name in sorted({*names, *unfinished}):
            if name.lower().endswith(".gguf") and not name.startswith("."):
                if name in unfinished:
                    notes.append(f"{Path(folder, name)} is still being downloaded")
                else:
                    yield Path(folder, name)


def _read_files(paths: list[Path], known: Mapping[Path, _File]) -> dict[Path, _File]:
    files = {}
    for path in paths:
        old, stamp = known.get(path), file_stamp(path)
        files[path] = old if old and old.stamp == stamp else _File(stamp)
    budget = _VERIFIED_BYTES_PER_SCAN
    for path, file in sorted(files.items(), key=lambda item: -item[1].arrived_ns):
        try:
            if file.verified:
                continue
            if budget > 0:
                layout = read_layout(path)
                budget -= layout.header_bytes
                files[path] = _File(file.stamp, layout.header, verified=True)
            elif not file.header:
                files[path] = _File(file.stamp, read_header(path))
        except DealerError as error:
            is_lasting = not isinstance(error, UnreadableError)
            files[path] = _File(file.stamp, error=str(error), verified=is_lasting)
    return files


def _whole_entries(
    folder_of: Mapping[Path, int], files: Mapping[Path, _File], notes: list[str]
) -> list[_Entry]:
    """Join shards, and leave out what is damaged or incomplete."""
    shards: dict[tuple[Path, int], list[Path]] = defaultdict(list)
    for path in folder_of:
        match = _SHARD.search(path.stem)
        stem = path.with_name(path.stem[: match.start()] or "model" if match else path.stem)
        shards[stem, int(match[2]) if match else 1].append(path)
    entries: dict[Path, _Entry] = {}
    for (stem, count), paths in shards.items():
        first, header = paths[0], files[paths[0]].header
        if errors := [error for path in paths if (error := files[path].error)]:
            notes.append(errors[0])
        elif len(paths) != count:
            notes.append(f"{stem} has only {len(paths)} of its {count} shards")
        elif header:
            size = sum(stamp.size for path in paths if (stamp := files[path].stamp))
            entry = _Entry(folder_of[first], first, _outside_snapshot(stem), header, size)
            # A cache keeps a file's old revisions beside the one that was fetched last.
            rival = entries.get(entry.place)
            if not rival or files[first].arrived_ns > files[rival.path].arrived_ns:
                entries[entry.place] = entry
    return list(entries.values())


def _outside_snapshot(path: Path) -> Path:
    return Path(re.sub(r"(/models--[^/]+)/snapshots/[^/]+/", r"\1/", str(path)))


def _attach(companions: list[_Entry], models: list[_Entry], notes: list[str]) -> dict[Path, _Entry]:
    """Return the best of these companions for each model's path."""
    beside, beneath = defaultdict(list), defaultdict(list)
    for model in models:
        beside[model.place.parent].append(model)
        beneath[model.place.parent.parent].append(model)
    chosen: dict[Path, _Entry] = {}
    # The closest name wins, then the smallest file. Old cards compute slowly in BF16.
    for companion in sorted(
        companions, key=lambda c: (-len(c.words), "bf16" in c.place.name.lower(), c.size, c.path)
    ):
        folder, words = companion.place.parent, companion.words
        if words:
            # Repositories keep large quantisations, and sometimes drafts, in folders of their own.
            near = [*beside[folder], *beneath[folder], *beside[folder.parent]]
            owners = [model for model in near if model.words[: len(words)] == words]
        else:
            # A name like mmproj-F16 is only clear among quantisations of a single model.
            near = [*beside[folder], *beneath[folder]]
            owners = near if len({model.words for model in near}) == 1 else []
        owners = list(filter(companion.can_serve, owners))
        if not owners:
            notes.append(
                f"{companion.path} belongs to no model for certain; "
                "name it after its model, or put the two in a folder of their own"
            )
        for model in owners:
            chosen.setdefault(model.path, companion)
    return chosen


def _names(models: list[_Entry]) -> list[str]:
    """Give each model the plainest name that no other has.

    Where two want one name, neither gets it: a request must not reach another model just because a
    file has been added.
    """
    choices = [_name_choices(model) for model in models]
    wanted = Counter(name for names in choices for name in set(names))
    return [next((name for name in names if wanted[name] == 1), names[-1]) for names in choices]


def _name_choices(model: _Entry) -> list[str]:
    parts = model.place.parts[1:]
    repository = next((part for part in parts if part.startswith("models--")), None)
    if repository:
        # As llama.cpp's -hf names it: unsloth/Qwen3-8B-GGUF:Q4_K_M.
        prefix = repository.removeprefix("models--").replace("--", "/", 1)
        tags = _QUANTISATION.findall(model.place.name)[-1:]
        names = [f"{prefix}:{tag}" for tag in (*tags, model.place.name)]
    else:
        names = [model.place.name] if model.words else []  # ggml-model-f16 says nothing
    names += ["/".join(parts[-count:]) for count in range(2, len(parts) + 1)] or [model.place.name]
    # llama-server splits --alias at commas, and would take a leading dash for a flag.
    return [
        "".join(c if c.isprintable() and c != "," else "_" for c in name).lstrip("- ").rstrip()
        for name in names
    ]
