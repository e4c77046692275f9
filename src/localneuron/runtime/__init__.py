"""Controls of the simulated runtime that the real one lacks."""
