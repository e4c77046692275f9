"""Native PyTorch: the `neuron` device, on Trainium2 and 3 from release 2.33.

A device tensor is an ordinary strided tensor of PyTorch's PrivateUse1 backend, whose bytes are in host
memory. Views, aliasing, storages and autograd are therefore PyTorch's own. The first call of an operator with
each signature is lowered and compiled, which gives its refusals, memory and time. PyTorch's CPU kernel
computes the values, and so rounds after each operator as the device does. Later calls only look that up.

| Module | Job |
|---|---|
| `install`, `stand_ins`, `autocast`, `pinning` | Register the device at `import torch` |
| `kernels`, `tensors`, `layers` | Register its kernels on first use: views, allocation, attention |
| `sharded_attention` | Attention on DTensors. `distributed/` has the process group |
| `backend` | Device tensors on host memory: `host_view` and `adopt` |
| `runtime` | The cores behind the device indices, and the predicted clock |
| `eager` | Each operator's kernel, and what a new signature does: execute, transfer, fall back or fail |
| `flash` | Attention's lowering, in blocks where the device has a flash kernel |
| `lowering`, `operators` | An ATen function as a graph, and an operator's predicted time and memory |
| `host`, `wide_types`, `rounding`, `dry` | Values: plain, in 32 bits, as flags say, or none |
| `observing`, `nonfinite`, `shadows` | What `localneuron check` learns of launches, NaNs and rounding |
| `fallbacks`, `refusals` | AWS's table: what runs on the CPU, and what fails |
| `allocator`, `blocks`, `memory`, `snapshots` | The caching allocator, its statistics and its history |
| `module`, `devices`, `streams`, `generators` | `torch.neuron` |
| `compile/`, `compile_gain` | `torch.compile` and NKI kernels, and what compiling would gain |
| `profiling`, `profile_events` | `torch.profiler` |
| `package`, `tracking`, `metrics`, `environment` | The names of `torch_neuronx` |

`install` runs inside `import torch`, which any module of the core may be in the middle of. So what it imports
must not import `private` or `patches`, or what imports those, at its top.
"""

import torch  # noqa: F401  # Its autoload imports modules of this package, which must not be half imported.
