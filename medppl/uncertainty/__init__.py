"""From the Gaussian that predicts to the posterior that sds, intervals and draws report."""
