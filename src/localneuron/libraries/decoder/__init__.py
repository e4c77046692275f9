"""A tensor-parallel decoder, built from a Hugging Face config."""
