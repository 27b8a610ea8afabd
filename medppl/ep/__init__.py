"""The conditioned posterior, by expectation propagation (EP)."""
