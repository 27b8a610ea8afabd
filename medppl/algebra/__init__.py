"""Gaussians and the dense linear algebra under them, in NumPy."""
