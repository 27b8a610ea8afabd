"""The scikit-learn layer: labels, scaling, calibration and storage around the closed forms."""
