"""The command's own loggers."""

from localneuron.compiler.cache.log import tagged

log = tagged("NEURON_PARALLEL_COMPILE")
analysis_log = tagged("ANALYZE")
