"""From a caller's functions and arguments to the graph of a product."""
