"""Stochastic estimators. They know only `Operator`: no loss, no model, no jaxpr."""
