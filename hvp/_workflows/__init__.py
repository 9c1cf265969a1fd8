"""What people run on a whole problem: diagnosis, and the context that keeps work on the GPU."""
