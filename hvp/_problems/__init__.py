"""A loss with its parameters and data, in JAX or in PyTorch."""
