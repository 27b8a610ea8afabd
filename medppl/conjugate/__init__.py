"""The closed forms, in NumPy and SciPy. Nothing here imports JAX or the NumPyro models."""
