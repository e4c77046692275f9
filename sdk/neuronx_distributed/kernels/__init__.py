"""Importable, for the models that name them. They are not built."""
