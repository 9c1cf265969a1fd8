"""Passes over one stage of a product: what runs once, or what runs for each vector."""
