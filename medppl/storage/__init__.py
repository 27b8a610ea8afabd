"""Saved models: the container, format 3 in `model`, and an upgrade from each earlier format."""
