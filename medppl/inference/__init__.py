"""Sampling, ArviZ output and validation: where the closed forms meet the NumPyro models."""
