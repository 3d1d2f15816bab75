"""The part of a run's setting that TensorFlow knows."""

from __future__ import annotations

from dataclasses import replace

import tensorflow as tf

from tb_nanplugin._adapters.keras.setting import describe_keras
from tb_nanplugin._adapters.tensorflow.observe.watched import Watched
from tb_nanplugin._records.step import Step
from tb_nanplugin._watch.protocol import TrainingSetting


def describe_tensorflow(watched: Watched, step: Step) -> TrainingSetting:
    variables, trains = watched.variables, step.split == "train"
    kind = tf.DeviceSpec.from_string(variables.replicas[0].device).device_type or "CPU"
    driver = None
    if kind == "GPU":
        details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
        kind, build = details.get("device_name", kind), tf.sysconfig.get_build_info()
        if build.get("is_cuda_build"):
            driver = f"CUDA {build.get('cuda_version')}, cuDNN {build.get('cudnn_version')}"
    return replace(
        describe_keras(variables.models, list((watched.optimizers or variables.optimizers).values())),
        framework="tensorflow",
        device_kind=kind,
        driver=driver,
        devices=variables.replicas_in_sync,
        replicas=variables.replicas_in_sync,
        rows_per_replica=step.batch_size if trains else None,
        compiled=watched.compiled if trains else None,
    )
