"""Krylov solvers. They know only `Operator`: no loss, no model, no jaxpr."""
