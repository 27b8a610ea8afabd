"""One criterion, the evidence of the logistic model, chooses every setting."""
