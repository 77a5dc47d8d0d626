"""Reading a data set, with neither Beam nor TensorFlow. `training.load` stands on this too."""
