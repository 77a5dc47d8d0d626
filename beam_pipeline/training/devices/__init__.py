"""Offers one interface to CPUs, GPUs and TPUs, on JAX or on TensorFlow."""
