import os

import pytest

from tests.support.detectors import trained_detector


@pytest.fixture(scope="session", autouse=True)
def _compile_each_program_once(shared_folder):
    import jax

    settings = {
        "jax_compilation_cache_dir": str(shared_folder / "compiled"),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)
    # With all eight, before a test's --cpu_devices can fix the number for the process.
    jax.devices()


@pytest.fixture(scope="module", autouse=True)
def _seed_hand_made_networks():
    """Seeds Keras, or the weights would depend on the files that this worker ran before."""
    import keras

    keras.utils.set_random_seed(0)


@pytest.fixture(scope="session")
def detector(shared_folder):
    return trained_detector(shared_folder / "trained_detector")
