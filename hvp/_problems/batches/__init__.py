"""Reading a caller's batches, and putting them on the devices."""
