"""Size a model for serving or training: its structure, its graphs, the rows and the reports."""
