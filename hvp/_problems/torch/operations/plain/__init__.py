"""PyTorch's functions in plainer PyTorch operations. `spellings` says which replaces which."""
