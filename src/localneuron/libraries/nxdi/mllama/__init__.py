"""Mllama (Llama 3.2 Vision): a Llama whose cross-attention layers read a vision encoder's output."""
