"""What the libraries for large models are built from."""
