"""A backbone that is small enough to check by hand."""

import numpy as np


def save_backbone(path, width=6, gain=1.0):
    """One convolution of stride 4, whose output numpy can work out."""
    import keras

    layer = keras.layers.Conv2D(width, 1, strides=4, use_bias=False)
    model = keras.Sequential([keras.Input((None, None, 3)), layer])
    kernel = np.random.default_rng(0).normal(size=(3, width)).astype("float32") * gain
    layer.set_weights([kernel[None, None]])
    model.save(path)
    return kernel
