"""One attempt's spells, from all its writers, sorted into incidents."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tb_nanplugin._records.model import Course, Replay, Role, Spell, Split
from tb_nanplugin._records.read.logs import StreamLog


@dataclass(frozen=True)
class Episode:
    """A spell, with all that its stream says about it."""

    stream: StreamLog
    spell: Spell
    course: Course
    replay: Replay | None

    @property
    def split(self) -> Split:
        return "validation" if self.stream.is_validation else self.spell.split

    @property
    def is_logged(self) -> bool:
        return self.spell.tensor.role == "logged"

    @property
    def moment(self) -> tuple[int, int, int]:
        # Watched validation at step n follows n training steps, so it precedes the training step n.
        part = 2 + (self.split == "validation") if self.is_logged else int(self.split == "train")
        return self.spell.step, part, -1 if self.spell.inherited else self.spell.tensor.order


@dataclass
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
    def reached(self) -> list[Role]:
        return list(dict.fromkeys(role for episode in self.episodes for role in episode.course.reached))

    @property
    def holds(self) -> list[str]:
        return list(dict.fromkeys(name for episode in self.episodes for name in episode.course.holds))

    @property
    def devices(self) -> list[str]:
        """All on which the origin's tensor went bad at once. The clock never breaks a tie."""
        ties = [
            episode
            for episode in self.episodes
            if episode.moment[:2] == self.first.moment[:2] and _place(episode) == _place(self.first)
        ]
        return list(dict.fromkeys(tie.stream.device_label(device) for tie in ties for device in tie.spell.devices))


def find_outbreaks(streams: Sequence[StreamLog]) -> list[Outbreak]:
    """In the order of their origins."""
    episodes = [
        Episode(stream, spell, stream.courses.get(spell.id) or _just_opened(spell), stream.replays.get(spell.id))
        for stream in streams
        for spell in stream.spells.values()
    ]
    outbreaks: dict[tuple[object, ...], Outbreak] = {}
    active: list[tuple[Episode, Outbreak]] = []
    for episode in sorted(episodes, key=_precedence):
        active = [(cause, outbreak) for cause, outbreak in active if _lasts_until(cause) >= episode.spell.step]
        outbreak = next((outbreak for cause, outbreak in active if _explains(cause, episode)), None)
        if outbreak is None:
            outbreak = outbreaks.setdefault(_place(episode), Outbreak(episode))
            outbreak.recurrences += bool(outbreak.episodes)
            outbreak.latest_start = episode.course.since
        outbreak.episodes.append(episode)
        active.append((episode, outbreak))
    return list(outbreaks.values())


def _just_opened(spell: Spell) -> Course:
    return Course(last_step=spell.step, steps=1, since=spell.step, reached=spell.reached)


def _place(episode: Episode) -> tuple[object, ...]:
    return episode.spell.tensor.name, episode.spell.tensor.role, episode.split


def _precedence(episode: Episode) -> tuple[object, ...]:
    device = episode.stream.device_label(episode.spell.tensor.device)
    return episode.moment, len(device), device, episode.spell.tensor.name


def _lasts_until(episode: Episode) -> float:
    """The last step at which the episode may still have been spreading."""
    course, spell = episode.course, episode.spell
    if course.since != spell.step:  # Reopened: what lay between its series is not known.
        return spell.step
    if course.healthy_at is not None:
        return course.healthy_at - 1
    if episode.is_logged:  # A tensor that is no longer logged must not hide what comes long after.
        return course.last_step + (1 if spell.clean_step is None else spell.step - spell.clean_step)
    return float("inf")


def _explains(cause: Episode, effect: Episode) -> bool:
    """Whether `effect`, which began while `cause` lasted, is only its spread."""
    if effect.is_logged:
        return cause.course.reached != ("metric",)
    if cause.is_logged or cause.stream is effect.stream:  # A watcher has already told its own spells apart.
        return False
    if cause.moment[:2] == effect.moment[:2]:
        return cause.course.reached != ("metric",) or effect.course.reached == ("metric",)
    return "weight" in cause.course.reached or _place(cause) == _place(effect)
