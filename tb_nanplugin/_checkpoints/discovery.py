"""From the paths that a user gives to checkpoints, each of which may lie in several files."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from tb_nanplugin._checkpoints import names
from tb_nanplugin._checkpoints.formats.detection import guess_format

_SHARD = re.compile(r"(.+)-(\d{5,6})-of-(\d{5,6})(\.\w+)", re.IGNORECASE)
_NO_CHECKPOINTS = re.compile(
    r"^\._|tfevents|\.(distcp|json|jsonl|ya?ml|txt|log|md|csv|py|png|jpe?g|webp|wav|flac|mp[34])$"
)
"""These are not worth opening, and a data set may have millions."""


@dataclass
class Candidate:
    """A checkpoint that is yet to be read."""

    path: Path | str
    """What the user would load."""
    files: list[Path] = field(default_factory=list)
    """Each goes to a reader. A folder stands for all that is in it."""
    errors: list[str] = field(default_factory=list)
    is_guess: bool = False
    """Only its first bytes look like a checkpoint's, so it is passed over if it cannot be read."""
    data: list[Path] = field(default_factory=list)
    """The files that the reader of TensorFlow's index opens by itself."""

    @property
    def size(self) -> int:
        inner = [Path(top, name) for file in self.files for top, _, some in os.walk(file) for name in some]
        return sum(os.path.getsize(file) for file in (*self.files, *self.data, *inner) if os.path.isfile(file))


def discover(paths: Iterable[str]) -> list[Candidate]:
    """Each checkpoint once, however many of the paths lead to it."""
    finder = _Finder()
    found: dict[str, Candidate] = {}
    files: dict[str, dict[str, Path]] = {}
    for path in paths:
        for candidate in finder.candidates(path):
            found.setdefault(key := os.path.realpath(candidate.path), candidate)
            for file in candidate.files:
                files.setdefault(key, {}).setdefault(os.path.realpath(file), file)
    for key, some in files.items():
        found[key].files = list(some.values())
    listed = {file for candidate in found.values() if _is_shard_list(candidate.path) for file in candidate.files}
    return [
        candidate
        for candidate in found.values()
        if _is_shard_list(candidate.path) or not (candidate.files and listed.issuperset(candidate.files))
    ]


class _Finder:
    """Lists each folder once, so that the time grows only with the number of files."""

    def __init__(self) -> None:
        self._spellings: dict[Path, dict[str, str]] = {}
        self._formats: dict[Path, str | None] = {}
        self._whole_sets: set[Path] = set()

    def candidates(self, given: str) -> list[Candidate]:
        path = Path(given)
        if re.match(r"\w{2,}://", given):
            return [Candidate(given, errors=["scan reads local files only; download or mount it first"])]
        if os.path.exists(path) and self._is_part_of_its_folder(path):
            return [self._of_folder(path.parent)]
        if os.path.isdir(path):
            return list(self._walk(path))
        if os.path.isfile(index := self._beside(path, f"{path.name}.index")):
            return [self._of_file(index, whole=False)]
        if prefixes := self._prefixes_behind(path):
            return [candidate for prefix in prefixes for candidate in self.candidates(str(prefix))]
        return [self._of_file(path, whole=False) if os.path.exists(path) else Candidate(path, [path])]

    def _is_part_of_its_folder(self, path: Path) -> bool:
        """`scan DIRECTORY/*` is given those too."""
        name, kind = path.name.lower(), path.name not in ("", "..") and self._format_of(path.parent)
        if kind == "pytorch_distributed":
            return name.endswith(".distcp") or bool(names.DISTRIBUTED_METADATA.fullmatch(name))
        return (
            name in names.SAVED_MODELS
            if kind == "saved_model"
            else kind == "orbax" and not names.is_checkpoint_name(name)
        )

    def _prefixes_behind(self, path: Path) -> list[Path]:
        """The checkpoints that one of TensorFlow's side files stands for."""
        files = [path] if path.suffix.lower() == ".meta" else []
        if path.name.lower() == "checkpoint":
            files = [file for file in self._siblings(path) if file.suffix.lower() in (".index", ".meta")]
        prefixes = {file.with_suffix("") for file in files} - {path}
        return sorted(each for each in prefixes if each.is_file() or self._beside(each, f"{each.name}.index").is_file())

    def _walk(self, root: Path) -> Iterator[Candidate]:
        faults: list[OSError] = []
        seen, roots = set(), [str(root)]
        for top in roots:  # Links come last, so that a checkpoint keeps its name rather than that of a `latest`.
            for directory, subdirectories, files in os.walk(top, onerror=faults.append):
                folder, is_new = Path(directory), (real := os.path.realpath(directory)) not in seen
                seen.add(real)
                kind, is_unfinished = self._format_of(folder), names.UNFINISHED_ORBAX in folder.name
                inner = ("variables", "assets") if kind == "saved_model" else ()
                wanted = (name for name in subdirectories if name.lower() not in inner and not name.startswith("."))
                subdirectories[:] = sorted(wanted) if is_new and kind != "orbax" and not is_unfinished else []
                roots += filter(os.path.islink, (os.path.join(directory, name) for name in subdirectories))
                if is_new and is_unfinished:
                    yield Candidate(folder, errors=["Orbax has not finished saving it"])
                elif is_new:
                    yield from [self._of_folder(folder)] if kind else ()
                    others = (folder / name for name in files if kind != "orbax" or names.is_checkpoint_name(name))
                    yield from filter(
                        None, map(self._found, sorted(others, key=lambda file: (file.is_symlink(), file)))
                    )
        yield from (Candidate(Path(each.filename), errors=[f"cannot be listed ({each.strerror})"]) for each in faults)

    def _found(self, file: Path) -> Candidate | None:
        """For a file that was not named, but lies in a folder that was."""
        if names.is_checkpoint_name(file.name):
            return self._of_file(file, whole=True)
        if _NO_CHECKPOINTS.search(file.name.lower()) or not (guess := guess_format(file)):
            return None
        return Candidate(file, [file], is_guess=not (guess == "flax" and names.FLAX_FILE.fullmatch(file.name)))

    def _of_folder(self, folder: Path) -> Candidate:
        if self._format_of(folder) != "saved_model":
            return Candidate(folder, [folder])
        index = self._beside(self._beside(folder / "variables", "variables") / "variables", "variables.index")
        if not index.exists():
            return Candidate(folder, errors=["the SavedModel has no variables/variables.index"])
        return Candidate(folder, [index], data=self._data_of(index))

    def _of_file(self, file: Path, whole: bool) -> Candidate:
        """With `whole`, a shard stands for all of its set."""
        if part := names.TENSORFLOW_PART.fullmatch(file.name):
            index = self._beside(file, f"{part[1]}.index")
            if not index.exists():
                return Candidate(index.with_suffix(""), errors=[f"{index.name} is missing"])
            return Candidate(index.with_suffix(""), [index], data=self._data_of(index))
        if _is_shard_list(file):
            return self._listed_shards(file)
        if not (shard := _SHARD.fullmatch(file.name)):
            return Candidate(file, [file])
        stem, number, count, suffix = shard.groups()
        listing, pattern = (
            self._beside(file, f"{stem}{suffix}.index.json"),
            file.with_name(f"{stem}-*-of-{count}{suffix}"),
        )
        path = listing if whole and listing.exists() else pattern
        if not whole or pattern in self._whole_sets:
            return Candidate(path, [file])
        self._whole_sets.add(pattern)

        def numbered(index: int) -> Path:
            return self._beside(file, f"{stem}-{index:0{len(number)}}-of-{count}{suffix}")

        first = 0 if numbered(0).exists() else 1
        return Candidate(path, [*map(numbered, range(first, first + int(count))), file])

    def _listed_shards(self, listing: Path) -> Candidate:
        try:
            places = json.loads(listing.read_bytes())["weight_map"].values()
            shards = {name for place in places for name in (place if isinstance(place, list) else [place])}
            return Candidate(listing, [self._beside(listing, Path(name).name) for name in sorted(shards)])
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            return Candidate(listing, errors=[f"the list of shards is damaged ({type(error).__name__}: {error})"])

    def _data_of(self, index: Path) -> list[Path]:
        start = f"{index.stem}.data-".lower()
        return [index.with_name(name) for key, name in self._names_in(index.parent).items() if key.startswith(start)]

    def _siblings(self, path: Path) -> list[Path]:
        return [path.with_name(name) for name in self._names_in(path.parent).values()]

    def _beside(self, path: Path, name: str) -> Path:
        """A file in the same folder, in whatever letter case it has there."""
        exact = path.parent / name
        return exact if os.path.lexists(exact) else path.parent / self._names_in(path.parent).get(name.lower(), name)

    def _format_of(self, folder: Path) -> str | None:
        if folder not in self._formats:
            self._formats[folder] = names.folder_format(self._names_in(folder).values())
        return self._formats[folder]

    def _names_in(self, folder: Path) -> dict[str, str]:
        """By their lower case."""
        if folder not in self._spellings:
            try:
                self._spellings[folder] = {name.lower(): name for name in os.listdir(folder)}
            except (OSError, ValueError):
                self._spellings[folder] = {}
        return self._spellings[folder]


def _is_shard_list(path: Path | str) -> bool:
    return str(path).lower().endswith(names.SHARD_LISTS)
