"""Python imports this before the first line of a program that `tb-nanplugin run` has started, and of its children."""

import importlib
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _start() -> None:
    if sys.prefix == os.environ.get("TB_NANPLUGIN_RUN_PREFIX"):
        # The package is taken from where this file lies, which the program's path need not lead to.
        package = os.path.dirname(os.path.dirname(_HERE))
        spec = importlib.util.spec_from_file_location("tb_nanplugin", os.path.join(package, "__init__.py"))
        assert spec and spec.loader
        sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    if importlib.util.find_spec("tb_nanplugin"):
        importlib.import_module("tb_nanplugin._run.lookout").start()
    elif importlib.util.find_spec("torch") or importlib.util.find_spec("keras"):
        print(f"tb_nanplugin: nothing is watched in {sys.executable}, where it is not installed", file=sys.stderr)


def _run_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, and the environment may have its own."""
    own = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__):
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, own)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
try:
    _run_hidden_sitecustomize()
finally:
    _start()
