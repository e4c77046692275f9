"""`torch_xla`: steps, loaders, checkpoints, mixed precision, metrics and collectives on the lazy device."""
