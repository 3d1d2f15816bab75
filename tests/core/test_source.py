"""The user's line is told from a library's, wherever the library is installed."""

from tb_nanplugin._records.model import Replay
from tb_nanplugin._watch.replay.source import Frame, choose_frame, with_callers, with_lines


def test_a_package_beside_its_metadata_is_a_library_and_a_script_there_is_not(tmp_path):
    target = tmp_path / "deps [v2]"
    (target / "framework_cpu-1.0.dist-info").mkdir(parents=True)
    library = Frame(str(target / "framework" / "ops" / "math.py"), 1, "log")
    for own in ("train.py", "frame/train.py"):
        script = Frame(str(target / own), 2, "forward")
        assert choose_frame([library, script]) == script
        assert choose_frame([script, Frame(str(tmp_path / "main.py"), 3, "main")]) == script


def test_the_stack_runs_from_the_users_outermost_line_to_the_op():
    packages = "/env/site-packages"
    layer = Frame(f"{packages}/torch/nn/modules/linear.py", 1, "forward")
    dispatch = Frame(f"{packages}/torch/nn/modules/module.py", 2, "_call_impl")
    model = Frame(f"{packages}/transformers/modeling.py", 3, "forward")
    launcher = Frame(f"{packages}/click/core.py", 6, "invoke")
    frames = [layer, dispatch, model, dispatch, Frame("/home/train.py", 4, "train"), launcher]
    replay = with_lines(Replay("reproduced"), frames, ["modules/module.py"])
    assert (replay.source.line, replay.library_source.line) == (4, 3)
    later = [Frame("/home/train.py", 9, "train"), Frame("/home/train.py", 5, "main"), launcher]
    assert [frame.line for frame in with_callers(replay, later).stack] == [5, 4, 3, 1]
    under_trainer = with_callers(with_lines(Replay("reproduced"), [model], ()), later)
    assert (with_callers(replay, later).caller, under_trainer.caller.line, under_trainer.source.line) == (None, 9, 3)
    for phase, lines in {"forward": (3, 1), "update": (1, None)}.items():
        alone = with_lines(Replay("reproduced", phase=phase), [layer, model], ())
        assert (alone.source.line, alone.library_source and alone.library_source.line) == lines
