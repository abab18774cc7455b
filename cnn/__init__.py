"""Convolutional layers compiled with Cython, for NumPy."""

__version__ = "0.1.0"
