"""`explain` for PyTorch: one call of any function under the replay's tracer."""

from tb_nanplugin._adapters.torch.explain.call import trace_call

__all__ = ["trace_call"]
