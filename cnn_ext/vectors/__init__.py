"""Vector primitives, and the loops that many kernels share."""
