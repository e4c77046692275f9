"""What the `xla` and `neuron` process groups share: joining a job, and moving bytes between its ranks."""
