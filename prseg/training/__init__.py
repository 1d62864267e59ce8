"""One training loop for every model, on any number of ranks."""
