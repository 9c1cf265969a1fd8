"""From a caller's loss to compiled products. The only layer that sees a jaxpr."""
