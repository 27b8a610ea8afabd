"""Saved models: the container, and a reader for each version of what it holds."""
