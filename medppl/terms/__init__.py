"""A model is a sum of terms. Each turns some columns into coordinates, with names and a prior."""
