"""TensorFlow: the summary op, and the adapter for Keras and hand-written loops.

`observe/` hears the calls of a step while it is traced or runs eagerly, and `screen/` adds one reduction for each
tensor and brings the results to the host. `steps.py` hands them to the core, after `guard.py` has undone a step that
`on_nan` forbids. `replay/` runs a step again, op by op. `session/` does all that for a TF1 graph.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tb_nanplugin._watch.protocol import Adapter, Core


def attach(core: Core, models: Sequence[Any], optimizers: Sequence[Any]) -> Adapter:
    # The summary op needs none of these.
    from tb_nanplugin._adapters.tensorflow import internals
    from tb_nanplugin._adapters.tensorflow.adapter import TensorFlowAdapter
    from tb_nanplugin._adapters.tensorflow.session.adapter import SessionAdapter

    if len(models) == 1 and (session := internals.plain_session(models[0])):
        return SessionAdapter(core, session)
    return TensorFlowAdapter(core, models, optimizers)
