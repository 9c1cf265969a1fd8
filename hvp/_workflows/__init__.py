"""What people run on a whole problem: diagnosis, sharpness, Newton-CG and influence."""
