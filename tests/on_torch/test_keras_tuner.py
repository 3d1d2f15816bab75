"""KerasTuner works alike on every backend, so it is tested on one."""

import keras
import keras_tuner
import numpy as np

import tb_nanplugin


class Line(keras_tuner.HyperModel):
    def build(self, hp):
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(hp.Choice("lr", [1e12, 0.01])), "mse")
        return model


def search(tuner, logdir, **arguments):
    tuner.search(np.ones((16, 3)), np.ones((16, 1)), batch_size=4, verbose=0, **arguments)
    return {run.run: run for run in tb_nanplugin.report(logdir).runs}


def test_each_execution_of_each_trial_is_a_run(tmp_path):
    tuner = keras_tuner.GridSearch(Line(), "loss", directory=tmp_path / "tuner", executions_per_trial=2)
    callback = tb_nanplugin.NanCallback(tmp_path / "logs", hparams={"data": "ones"})
    runs = search(tuner, tmp_path / "logs", callbacks=[callback])
    assert {name: (run.status, run.hparams) for name, run in runs.items()} == {
        f"{trial}/execution{execution}": (status, {"lr": rate, "data": "ones"})
        for trial, status, rate in [("0000", "failed", 1e12), ("0001", "finite", 0.01)]
        for execution in range(2)
    }


def test_a_directory_that_is_named_after_its_trial_is_kept(tmp_path):
    class Tuner(keras_tuner.GridSearch):
        def run_trial(self, trial, *args, **kwargs):
            callback = tb_nanplugin.NanCallback(tmp_path / "logs" / f"trial-{trial.trial_id}")
            return super().run_trial(trial, *args, **kwargs, callbacks=[callback])

    runs = search(Tuner(Line(), "loss", directory=tmp_path / "tuner"), tmp_path / "logs")
    assert sorted(runs) == ["trial-0000", "trial-0001"]
