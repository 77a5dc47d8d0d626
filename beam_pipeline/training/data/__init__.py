"""The reader: a data set as a tf.data pipeline. Of the frameworks, only TensorFlow."""
