"""Atomic saves of one file or several, and readers for the small files that users write."""

from localneuron.files.reading import parse_object, read_text
from localneuron.files.update import atomic_update, leaves, named, read_consistently
from localneuron.files.writing import atomic_write, is_url, make_folder, require_local, write_text

__all__ = [
    "atomic_update",
    "atomic_write",
    "is_url",
    "leaves",
    "make_folder",
    "named",
    "parse_object",
    "read_consistently",
    "read_text",
    "require_local",
    "write_text",
]
