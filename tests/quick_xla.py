"""Nearly all of JAX's time in the tests goes into compiling."""

import importlib.metadata

from packaging.version import Version


def quick_xla_flags():
    """They spare most of the code generator's share, and XLA still rewrites and fuses as ever."""
    flags = ["--xla_backend_optimization_level=0", "--xla_llvm_disable_expensive_passes=true"]
    if Version(importlib.metadata.version("jax")) < Version("0.11"):  # XLA aborts on a flag that it no longer has.
        flags += ["--xla_cpu_use_fusion_emitters=false", "--xla_cpu_parallel_codegen_split_count=1"]
    return " ".join(flags)
