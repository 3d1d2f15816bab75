from tests.on_tensorflow.conftest import expects_faults, fresh_keras, no_contained_faults, said  # noqa: F401
