"""Checks of anyone's closed form against its NumPyro model."""
