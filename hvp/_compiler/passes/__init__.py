"""Changes to a graph that leave its function as it is. `pipeline.py` puts them in order."""
