"""Sequential Laplacian MED in closed form."""
