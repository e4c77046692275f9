"""Training in several processes: the job, its collectives, and the optimizers and wrappers on top."""
