"""Pipeline parallelism: trace a model, cut it into stages, and run them to a schedule."""
