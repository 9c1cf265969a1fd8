"""Cutting a graph into blocks, and finding the equal ones."""
