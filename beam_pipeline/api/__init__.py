"""The functions of the Python API, whose arguments have the same names as the flags."""
