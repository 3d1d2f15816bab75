"""Summary ops for TensorFlow, and a `SummaryWriter` for PyTorch. Each imports its framework when it is first used."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from tb_nanplugin.summary import v1
from tb_nanplugin.summary._loading import load, load_torch_writer, unconverted

if TYPE_CHECKING:
    from tb_nanplugin._adapters.torch.summary.writer import SummaryWriter as SummaryWriter

__all__ = ["histogram", "nonfinite", "v1"]  # `import *` must not need PyTorch.


def __getattr__(name: str) -> Any:
    if name != "SummaryWriter":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return load_torch_writer()


@unconverted
def nonfinite(
    name: str, data: Any, step: Any = None, description: str | None = None, *, expected: str | Iterable[str] = ()
) -> Any:
    """Logs a tensor's NaN, +Inf and -Inf counts, magnitude and mask. A first offender is on disk when it returns.

    It follows the default writer, the default step, `record_if` and name scopes, and unlike a stock summary it
    records on every replica. A healthy tensor costs one reduction. Inside a watched step it acts as `probe`; outside
    one it cannot record under `jit_compile=True`, and says so once.

    Args:
        name: what the verdict and the dashboard call it, after any active name scopes.
        data: numbers of any dtype and shape: a dense, sparse or ragged tensor, `IndexedSlices`, a variable or an array.
        step: by default `tf.summary.experimental.get_step()`.
        description: kept in the summary's metadata.
        expected: kinds that are harmless here, of "nan", "+inf" and "-inf".

    Returns:
        A boolean tensor: whether it recorded.

    Raises:
        TypeError: if `data` holds no numbers.
        ValueError: if there is a writer but no step.
    """
    return load("ops").nonfinite(name, data, step, description, expected)


@unconverted
def histogram(
    name: str,
    data: Any,
    step: Any = None,
    buckets: Any = None,
    description: str | None = None,
    *,
    expected: str | Iterable[str] = (),
) -> Any:
    """A drop-in for `tf.summary.histogram`: does what `nonfinite` does, and writes a histogram of the finite values.

    Like the stock one, the histogram has 30 `buckets` by default, and only replica 0 writes it.
    """
    return load("ops").histogram(name, data, step, buckets, description, expected)
