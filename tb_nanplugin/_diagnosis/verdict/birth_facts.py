"""What a replay has observed about a birth, a sentence each."""

from __future__ import annotations

from collections.abc import Iterator

from tb_nanplugin._diagnosis.results import Origin
from tb_nanplugin._diagnosis.verdict.episodes import Episode
from tb_nanplugin._diagnosis.wording import KIND_LABELS, listing, occasion
from tb_nanplugin._records.kinds import kind_names
from tb_nanplugin._records.model import LEARNING_RATE, Replay


def birth_facts(episode: Episode, origin: Origin) -> Iterator[str]:
    replay = episode.replay
    if episode.spell.inherited:
        yield "the value was already there before the first watched step"
    if origin.tensor == LEARNING_RATE:
        yield f"the learning rate is {KIND_LABELS[origin.kind]}"
    if replay and replay.op:
        yield from _the_op(replay, origin)
        yield from _the_update(replay, origin)
    if replay and replay.outcome == "differs":
        yield f"the replay differs: {replay.reason}"


def capsule_facts(episode: Episode, origin: Origin) -> Iterator[str]:
    replay, loads = episode.replay, f"tb_nanplugin.load_capsule reads it, to try a fix on this {occasion(origin)}"
    if origin.capsule and replay and replay.capsule_lacks:
        yield f"the batch is in {origin.capsule}, but {replay.capsule_lacks}; {loads}"
    elif origin.capsule:
        yield f"the batch and the weights from before the {occasion(origin)} are in {origin.capsule}; {loads}"
    elif (
        episode.stream.start and not episode.stream.start.capsule and not (episode.is_logged or episode.spell.inherited)
    ):
        yield f"there is no capsule. capsule=True saves the failing {occasion(origin)}, to try a fix on it alone"


def _the_op(replay: Replay, origin: Origin) -> Iterator[str]:
    op = f"{replay.op}, in the derivative of {replay.forward_op}," if replay.forward_op else replay.op
    if replay.operands and all(operand.value for operand in replay.operands):
        given = " from " + listing([operand.value for operand in replay.operands])
    elif any(operand.masked_row for operand in replay.operands):
        given = " from a row that holds only -Inf"
    elif replay.operands and (shape := replay.operands[0].shape) and 0 in shape:
        given = f" from an empty tensor of shape {list(shape)}"
    elif largest := [operand.largest for operand in replay.operands if operand.largest is not None]:
        given = f" from inputs of up to {max(largest):.4g}"
    else:
        given = ""
    mixed = origin.counts is not None and len(kind_names(origin.counts.kinds)) > 1
    yield f"{op} made {'its first bad value' if mixed else KIND_LABELS[origin.kind]}{given}"
    if replay.error:
        yield f"where it is not compiled, this op raises {replay.error}"
    if replay.hidden_by_select:
        yield "a `where` kept the forward pass finite here, but its unselected branch is differentiated too"


def _the_update(replay: Replay, origin: Origin) -> Iterator[str]:
    if (gradient := replay.gradient) and gradient.largest == 0:
        yield "the whole gradient of this weight was exactly 0"
    elif gradient and gradient.value:
        yield f"the gradient of this element was {'exactly 0' if gradient.value in ('0.0', '-0.0') else gradient.value}"
    if replay.first_slot and replay.first_slot != origin.tensor:
        yield f"the optimizer's slot {replay.first_slot} went bad before the weight"
    if replay.reconstructed:
        yield (
            "the op comes from a reconstruction: the update had overwritten its inputs, and was run again on rebuilt "
            "copies. The optimizer's own kernel may compute it in another way"
        )
