"""Native PyTorch: the `neuron` device, on Trainium2 and 3 from release 2.33.

A device tensor is an ordinary strided tensor of PyTorch's PrivateUse1 backend, whose bytes are in host
memory. Views, aliasing, storages and autograd are therefore PyTorch's own. The first call of an operator with
each signature is lowered and compiled, which gives its refusals, memory and time. PyTorch's CPU kernel
computes the values, and so rounds after each operator as the device does. Later calls never reach Python.

| Module | Job |
|---|---|
| `install`, `kernels`, `autocast` | Register the device at `import torch`, and its kernels on first use |
| `csrc/`, `build`, `backend` | The C++ that PyTorch requires of a backend, its build, and the calls into it |
| `runtime` | The cores behind the device indices, and the predicted clock |
| `eager` | Decides what a new signature does: execute, transfer, fall back or fail |
| `lowering`, `operators` | An ATen function as a graph, and an operator's predicted time and memory |
| `host`, `wide_types`, `dry` | Computing values: as they are, in 32 bits, or not at all |
| `fallbacks`, `refusals` | AWS's table: what runs on the CPU, and what fails |
| `allocator`, `memory`, `snapshots` | The caching allocator's segments, its statistics and its history |
| `module`, `devices`, `streams`, `generators` | `torch.neuron` |
| `package` | The names of `torch_neuronx` |

`install` runs inside `import torch`, which any module of the core may be in the middle of. So what it imports
must not import `private`, `patches`, `dispatch/` or `lazy/` at its top.
"""

import torch  # noqa: F401  # Its autoload imports modules of this package, which must not be half imported.
