"""Importing `torch_xla` has registered the init method `pjrt://` already."""
