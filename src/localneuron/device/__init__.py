"""The simulated instance, and the models that run on it."""
