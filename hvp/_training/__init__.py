"""Curvature during training: sharpness with optax and with PyTorch, and Newton-CG."""
