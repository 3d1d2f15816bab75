"""One attempt's spells, from all its writers, sorted into incidents."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from tb_nanplugin._records.model import VARIABLE_ROLES, Course, Measurement, Replay, Role, Spell, Split
from tb_nanplugin._records.read.logs import StreamLog


@dataclass(eq=False, slots=True)
class Episode:
    """A spell, with all that its stream says about it."""

    stream: StreamLog
    spell: Spell
    course: Course
    replay: Replay | None
    split: Split = field(init=False)
    is_logged: bool = field(init=False)
    moment: tuple[int, int, int] = field(init=False)
    """Its step, the part of the step, and its place in that."""

    def __post_init__(self) -> None:
        spell = self.spell
        self.split = "validation" if self.stream.is_validation else spell.split
        self.is_logged = spell.tensor.role == "logged"
        # Watched validation at step n follows n training steps, so it precedes the training step n.
        part = 2 + (self.split == "validation") if self.is_logged else int(self.split == "train")
        self.moment = spell.step, part, -1 if spell.inherited else spell.tensor.order

    @property
    def measurement(self) -> Measurement | None:
        """Of the op's result after a replay that found it, else of the watched tensor."""
        return (self.replay and self.replay.measurement) or self.spell.measurement

    @property
    def is_inference(self) -> bool:
        """Whether it lies in a call of a model that is not being trained, so that no step dates it."""
        spell, progress = self.spell, self.stream.progress
        if spell.split != "validation" or (progress and (progress.last_trained_step is not None or not progress.calls)):
            return False
        return not (spell.has_loss and spell.step)

    @property
    def damage_step(self) -> int | None:
        """When it first left a variable bad."""
        if self.stream.revision:
            return self.course.damage_step
        reached = not set(VARIABLE_ROLES).isdisjoint(self.course.reached)
        return self.spell.step if reached and (self.spell.update != "dropped" or self.course.holds) else None


@dataclass(eq=False)
class Outbreak:
    """An incident before it is put into words: its first episode, and all that followed from it or repeated it."""

    first: Episode
    episodes: list[Episode] = field(default_factory=list)
    recurrences: int = 0
    latest_start: int = 0

    @property
    def lasting(self) -> bool:
        return any(episode.course.healthy_at is None for episode in self.episodes)

    @property
    def last_step(self) -> int:
        return max(episode.course.last_step for episode in self.episodes)

    @property
    def damage_step(self) -> int | None:
        return min((step for episode in self.episodes if (step := episode.damage_step) is not None), default=None)

    @functools.cached_property
    def reached(self) -> list[Role]:
        return list(dict.fromkeys(role for episode in self.episodes for role in episode.course.reached))

    @functools.cached_property
    def holds(self) -> list[str]:
        return list(dict.fromkeys(name for episode in self.episodes for name in episode.course.holds))

    @property
    def devices(self) -> list[str]:
        """All on which the origin's tensor went bad at once. The clock never breaks a tie."""
        moment, place = self.first.moment[:2], _place(self.first)
        ties = [episode for episode in self.episodes if episode.moment[:2] == moment and _place(episode) == place]
        return list(dict.fromkeys(tie.stream.device_label(device) for tie in ties for device in tie.spell.devices))


def find_outbreaks(streams: Sequence[StreamLog]) -> list[Outbreak]:
    """In the order of their origins. A passing recurrence adds to the last passing outbreak of its place."""
    outbreaks: list[Outbreak] = []
    passing: dict[tuple[object, ...], Outbreak] = {}
    for series in _unbroken_series(streams):
        first = series.first
        # A reopened spell has no record of where its latest series began, so it cannot be an origin.
        is_own = (series.lasting or series.damage_step is not None) and first.course.since == first.spell.step
        earlier = series if is_own else passing.setdefault(_place(first), series)
        if earlier is series:
            outbreaks.append(series)
        else:
            earlier.episodes += series.episodes
            earlier.recurrences += 1
            earlier.latest_start = series.latest_start
    return outbreaks


def _unbroken_series(streams: Sequence[StreamLog]) -> list[Outbreak]:
    episodes = [
        Episode(stream, spell, stream.courses.get(spell.id) or _just_opened(spell), stream.replays.get(spell.id))
        for stream in streams
        for spell in stream.spells.values()
    ]
    found: list[Outbreak] = []
    causes = _Causes()
    for episode in sorted(episodes, key=_precedence):
        series = causes.series_behind(episode)
        if series is None:
            found.append(series := Outbreak(episode, latest_start=episode.course.since))
        series.episodes.append(episode)
        causes.add(episode, series)
    return found


class _Causes:
    """The episodes that may explain later ones. Of a thousand ranks or tensors that are alike, it keeps two."""

    def __init__(self) -> None:
        self._active: list[tuple[Episode, Outbreak]] = []
        self._streams: dict[tuple[object, ...], list[StreamLog]] = {}
        self._first_end = math.inf

    def series_behind(self, effect: Episode) -> Outbreak | None:
        """Effects must come in the order of their steps."""
        if effect.spell.step > self._first_end + 1:
            self._active = [pair for pair in self._active if _lasts_until(pair[0]) + 1 >= effect.spell.step]
            self._first_end = min((_lasts_until(cause) for cause, _ in self._active), default=math.inf)
        for cause, series in self._active:
            if _explains(cause, effect):
                return series
        return None

    def add(self, cause: Episode, series: Outbreak) -> None:
        course, end = cause.course, _lasts_until(cause)
        # All that `_explains` asks of a cause, but for whether its stream is the effect's.
        place = None if cause.is_logged else _place(cause)
        traits = cause.moment[:2], place, end, course.reached, course.since, course.last_step, course.healthy_at
        streams = self._streams.setdefault(traits, [])
        if not streams or (len(streams) == 1 and streams[0] is not cause.stream):
            streams.append(cause.stream)
            self._active.append((cause, series))
            self._first_end = min(self._first_end, end)


def _just_opened(spell: Spell) -> Course:
    damage_step = spell.step if spell.grave and not spell.raised else None
    return Course(spell.step, steps=1, since=spell.step, reached=spell.reached, damage_step=damage_step)


def _place(episode: Episode) -> tuple[object, ...]:
    return episode.spell.tensor.name, episode.spell.tensor.role, episode.split


def _precedence(episode: Episode) -> tuple[object, ...]:
    device = episode.stream.device_label(episode.spell.tensor.device)
    return episode.moment[:2], episode.spell.received, episode.moment, len(device), device, episode.spell.tensor.name


def _lasts_until(episode: Episode) -> float:
    """The last step at which the episode may still have been spreading."""
    course, spell = episode.course, episode.spell
    if course.since != spell.step:  # Reopened: what lay between its series is not known.
        return spell.step
    if course.healthy_at is not None:
        return course.healthy_at - 1
    if episode.is_logged:  # A tensor that is no longer logged must not hide what comes long after.
        return course.last_step + (1 if spell.clean_step is None else spell.step - spell.clean_step)
    return math.inf


def _explains(cause: Episode, effect: Episode) -> bool:
    """Whether `effect` is only the spread of `cause`, or goes on from it with no healthy step between."""
    of_metrics = cause.course.reached == ("metric",), effect.course.reached == ("metric",)
    is_alike = cause.is_logged == effect.is_logged and cause.split == effect.split and not any(of_metrics)
    has_ended = cause.course.healthy_at is not None and cause.course.since == cause.spell.step
    if is_alike and has_ended and "state" not in cause.course.reached:  # Bad statistics leave the steps healthy.
        is_next = cause.split == "train" and effect.spell.step == cause.course.last_step + 1
        if is_next or (effect.spell.step <= cause.course.last_step and cause.stream is not effect.stream):
            return True
    if effect.spell.step > _lasts_until(cause):
        return False
    if effect.is_logged:
        return not of_metrics[0]
    if cause.is_logged or cause.stream is effect.stream:  # A watcher has already told its own spells apart.
        return False
    if cause.moment[:2] == effect.moment[:2]:
        return of_metrics[1] or not of_metrics[0]
    return "weight" in cause.course.reached or _place(cause) == _place(effect)
