"""Convolution: its geometry, its methods and the choice between them."""
