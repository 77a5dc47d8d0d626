"""What the training of every kind of model shares."""
