"""The scikit-learn layer: users' arguments in, and arrays and frames out."""
