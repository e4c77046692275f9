"""Collective communication between a job's ranks: synchronising, exchanging data and explaining hangs."""
