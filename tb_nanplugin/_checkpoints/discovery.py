"""From the paths that a user gives to checkpoints, each of which may lie in several files."""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tb_nanplugin._checkpoints.formats.detection import KNOWN, SUFFIXES, begins_like_checkpoint
from tb_nanplugin._checkpoints.unread import unread_format

_TENSORFLOW_PART = re.compile(r"(.+)\.(index|data-\d{5}-of-\d{5})")
_SHARD = re.compile(r"(.+)-(\d{5,6})-of-(\d{5,6})(\.\w+)")
_SHARD_LISTS = (".safetensors.index.json", ".bin.index.json", ".weights.json")
_TORCH_BIN = re.compile(r".*(model|optimizer).*\.bin")
_NO_CHECKPOINTS = re.compile(r"tfevents|\.(distcp|json|jsonl|ya?ml|txt|log|md|csv|py|png|jpe?g|webp|wav|flac|mp[34])$")
"""These are not worth opening, and a data set may have millions."""
_SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")


@dataclass
class Candidate:
    """A checkpoint that is yet to be read."""

    path: Path | str
    """What the user would load."""
    files: list[Path] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    is_guess: bool = False
    """Only its first bytes look like a checkpoint's, so it is passed over if it cannot be read."""

    @property
    def size(self) -> int:
        data = [part for file in self.files if file.suffix == ".index" for part in _tensorflow_data(file)]
        return sum(os.path.getsize(file) for file in (*self.files, *data) if os.path.isfile(file))


def discover(paths: Iterable[str]) -> list[Candidate]:
    """Each checkpoint once, however many of the paths lead to it."""
    found: dict[str, Candidate] = {}
    for path in paths:
        for candidate in _candidates(path):
            known = found.setdefault(os.path.realpath(candidate.path), candidate)
            known.files += [file for file in candidate.files if not _among(file, known.files)]
    listings = [candidate for candidate in found.values() if str(candidate.path).endswith(_SHARD_LISTS)]
    listed = {file for listing in listings for file in listing.files}
    return [
        candidate
        for candidate in found.values()
        if candidate in listings or not (candidate.files and listed.issuperset(candidate.files))
    ]


def _candidates(given: str) -> list[Candidate]:
    path = Path(given)
    if re.match(r"\w{2,}://", given):
        return [Candidate(given, errors=["scan reads local files only; download or mount it first"])]
    if os.path.isdir(path):
        return list(_walk(path))
    if path.name in _SAVED_MODELS and os.path.isfile(path):
        return [_saved_model(path.parent)]
    if os.path.isfile(index := f"{path}.index"):
        return [_of_file(Path(index), whole=False)]
    if prefixes := _prefixes_behind(path):
        return [candidate for prefix in prefixes for candidate in _candidates(str(prefix))]
    return [_of_file(path, whole=False) if os.path.exists(path) else Candidate(path, [path])]


def _prefixes_behind(path: Path) -> list[Path]:
    """The checkpoints that one of TensorFlow's side files stands for, since `scan DIRECTORY/*` is given those too."""
    files = [*path.parent.glob("*.index"), *path.parent.glob("*.meta")] if path.name == "checkpoint" else []
    files = [path] if path.suffix == ".meta" else files
    prefixes = {file.with_suffix("") for file in files} - {path}
    return sorted(prefix for prefix in prefixes if prefix.is_file() or os.path.isfile(f"{prefix}.index"))


def _walk(root: Path) -> Iterator[Candidate]:
    faults: list[OSError] = []
    seen, roots = set(), [str(root)]
    for top in roots:  # Links come last, so that a checkpoint keeps its name rather than that of a `latest`.
        for directory, subdirectories, names in os.walk(top, onerror=faults.append):
            is_new, is_saved_model = (real := os.path.realpath(directory)) not in seen, set(_SAVED_MODELS) & set(names)
            seen.add(real)
            wanted = (name for name in subdirectories if not (is_saved_model and name in ("variables", "assets")))
            subdirectories[:] = sorted(name for name in wanted if is_new and not name.startswith("."))
            if is_new and (unread := unread_format(names)):
                subdirectories.clear()
                yield Candidate(Path(directory), errors=[f"holds {unread}, which scan cannot read; it reads {KNOWN}"])
            roots += filter(os.path.islink, (os.path.join(directory, name) for name in subdirectories))
            if is_new and is_saved_model:
                yield _saved_model(Path(directory))
            if is_new:
                files = sorted((Path(directory, name) for name in names), key=lambda file: (file.is_symlink(), file))
                yield from filter(None, map(_found, files))
    yield from (Candidate(Path(fault.filename), errors=[f"cannot be listed ({fault.strerror})"]) for fault in faults)


def _found(file: Path) -> Candidate | None:
    """For a file that was not named, but lies in a folder that was."""
    name = file.name.lower()
    if name.startswith("._"):  # macOS puts these beside every file that it copies.
        return None
    if name.endswith((*SUFFIXES, *_SHARD_LISTS)) or _TENSORFLOW_PART.fullmatch(name) or _TORCH_BIN.fullmatch(name):
        return _of_file(file, whole=True)
    if name.endswith(".msgpack"):
        return Candidate(file, errors=[f"is in Flax's msgpack format, which scan cannot read; it reads {KNOWN}"])
    is_guess = not _NO_CHECKPOINTS.search(name) and begins_like_checkpoint(file)
    return Candidate(file, [file], is_guess=True) if is_guess else None


def _of_file(file: Path, whole: bool) -> Candidate:
    """With `whole`, a shard stands for all of its set."""
    if part := _TENSORFLOW_PART.fullmatch(file.name):
        prefix, index = file.with_name(part[1]), file.with_name(f"{part[1]}.index")
        return Candidate(prefix, [index]) if index.exists() else Candidate(prefix, errors=[f"{index.name} is missing"])
    if file.name.endswith(_SHARD_LISTS):
        return _listed_shards(file)
    if not (shard := _SHARD.fullmatch(file.name)):
        return Candidate(file, [file])
    stem, number, count, suffix = shard.groups()
    first = 0 if file.with_name(f"{stem}-{0:0{len(number)}}-of-{count}{suffix}").exists() else 1
    names = [f"{stem}-{first + n:0{len(number)}}-of-{count}{suffix}" for n in range(int(count))] if whole else []
    listing = file.with_name(f"{stem}{suffix}.index.json")
    path = listing if whole and listing.exists() else file.with_name(f"{stem}-*-of-{count}{suffix}")
    return Candidate(path, [file.with_name(name) for name in dict.fromkeys([*names, file.name])])


def _listed_shards(listing: Path) -> Candidate:
    try:
        places = json.loads(listing.read_bytes())["weight_map"].values()
        names = {name for place in places for name in (place if isinstance(place, list) else [place])}
        return Candidate(listing, [listing.with_name(Path(name).name) for name in sorted(names)])
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        return Candidate(listing, errors=[f"the list of shards is damaged ({type(error).__name__}: {error})"])


def _saved_model(directory: Path) -> Candidate:
    index = directory / "variables" / "variables.index"
    if not index.exists():
        return Candidate(directory, errors=["the SavedModel has no variables/variables.index"])
    return Candidate(directory, [index])


def _tensorflow_data(index: Path) -> Iterator[Path]:
    return index.parent.glob(f"{glob.escape(index.stem)}.data-*")


def _among(file: Path, files: list[Path]) -> bool:
    return file in files or os.path.realpath(file) in map(os.path.realpath, files)
