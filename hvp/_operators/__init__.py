"""Symmetric linear operators: their algebra, the curvature matrices, and exports."""
