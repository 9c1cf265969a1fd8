"""A PyTorch loss as a `Problem`. Only PyTorch's parameters load this folder."""
