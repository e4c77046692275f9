"""`nki.isa`: the instructions, each with the constraints of its reference page."""
