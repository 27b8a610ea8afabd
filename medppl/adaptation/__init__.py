"""Adapting a fitted classifier to unlabelled rows by matching the densities of its scores."""
