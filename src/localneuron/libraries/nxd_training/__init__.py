"""NxD Training: train the decoder as a YAML file says."""
