"""PyTorch's capsules. This module implements `Restorer`."""

from tb_nanplugin._adapters.torch.capsules.restoring import restore
from tb_nanplugin._adapters.torch.capsules.structures import may_build, tensor

__all__ = ["may_build", "restore", "tensor"]
