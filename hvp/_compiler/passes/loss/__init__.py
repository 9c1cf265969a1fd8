"""Passes over a loss, which put in equal functions with faster or more accurate derivatives."""
