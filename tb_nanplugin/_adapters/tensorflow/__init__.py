"""TensorFlow: the summary op, and the adapter for Keras and hand-written loops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tb_nanplugin._watch.protocol import Adapter
    from tb_nanplugin._watch.session import Session


def attach(session: Session, models: Sequence[Any], optimizers: Sequence[Any]) -> Adapter:
    from tb_nanplugin._adapters.tensorflow.adapter import TensorFlowAdapter  # The summary op needs none of it.

    return TensorFlowAdapter(session, models, optimizers)
