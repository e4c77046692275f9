"""`nki.isa`: the engines' own instructions, with their rules."""
