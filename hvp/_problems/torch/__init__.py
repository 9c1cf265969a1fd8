"""From a PyTorch module and its loss to a JAX function. Only a PyTorch module loads this folder."""
