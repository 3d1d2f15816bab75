import json
import os
from types import SimpleNamespace

import pytest

from tb_nanplugin._surfaces.cli import main

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


@pytest.fixture
def scan(tmp_path, monkeypatch, capsys):
    """Runs the command in `tmp_path`, for JSON and for text."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        arguments = ["scan", *map(str, arguments or ["."])]
        capsys.readouterr()
        code = main([*arguments, "--json"])
        printed = capsys.readouterr()
        result = json.loads(printed.out, parse_constant=pytest.fail)
        assert main(arguments) == code
        checkpoints = {checkpoint["path"]: checkpoint for checkpoint in result["checkpoints"]}
        return SimpleNamespace(
            code=code,
            text=capsys.readouterr().out,
            errors=printed.err,
            checkpoints=checkpoints,
            statuses={path: checkpoint["status"] for path, checkpoint in checkpoints.items()},
            bad={bad["tensor"]: bad for checkpoint in checkpoints.values() for bad in checkpoint["bad_tensors"]},
            series=result["series"],
        )

    return run
