"""P(y | f): the link, its Gaussian averages for EP, and its calibration."""
