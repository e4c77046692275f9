"""The `neuron` backend of `torch.distributed`.

A process group is PyTorch's own, so that it can hold gloo beside this backend, and so that DDP's C++ and the
functional collectives reach it. A backend cannot be written in Python. So the group holds an inert one, and
the kernels of the `c10d` operators do the work.

| Module | Job |
|---|---|
| `registration` | Name the backend at `import torch`. The rest waits for the first group |
| `groups` | Take this rank's core, join the job, and make each group |
| `kernels` | The `c10d` operators and their refusals |
| `collectives`, `peers` | Collectives, and sends and receives |
| `timing` | Their predicted time and memory |
| `ddp` | What DDP needs from the device |
| `sampling`, `absent` | A dry run of a large job, in which only two workers of each node run |
"""
