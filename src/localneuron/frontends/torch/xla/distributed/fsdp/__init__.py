"""torch-xla's fully sharded data parallelism."""
