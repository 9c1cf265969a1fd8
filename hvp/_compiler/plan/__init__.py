"""What to keep from the linearization, in which order to compute, and whether it fits."""
