"""`eigsh` of a matrix over many batches, in a few passes that each multiply a block."""
