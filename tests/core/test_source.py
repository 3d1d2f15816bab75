"""The user's line is told from a library's, wherever the library is installed."""

from tb_nanplugin._watch.replay.source import Frame, choose_frame


def test_a_package_beside_its_metadata_is_a_library_and_a_script_there_is_not(tmp_path):
    target = tmp_path / "deps [v2]"
    (target / "framework_cpu-1.0.dist-info").mkdir(parents=True)
    library = Frame(str(target / "framework" / "ops" / "math.py"), 1, "log")
    for own in ("train.py", "frame/train.py"):
        script = Frame(str(target / own), 2, "forward")
        assert choose_frame([library, script]) == script
        assert choose_frame([script, Frame(str(tmp_path / "main.py"), 3, "main")]) == script
