"""Passes over a product's graph, once the loss has been differentiated twice."""
