"""transformers-neuronx, as a facade on NxD Inference."""
