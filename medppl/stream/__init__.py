"""A stream of batches: what is kept of it, and the two rules that learn from it."""
