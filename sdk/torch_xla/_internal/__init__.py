"""Private to torch-xla, but Lightning imports it whenever `torch_xla` is installed."""
