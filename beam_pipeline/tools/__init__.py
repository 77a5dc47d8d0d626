"""The commands that examine a data set or plan a conversion. None needs Beam or TensorFlow."""
