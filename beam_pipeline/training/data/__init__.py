"""Reads a data set as a tf.data pipeline, with TensorFlow and no other framework."""
