"""NxD Inference: language models that are compiled once, and served across cores."""
