"""The PyTorch front end: a core that records operators as graphs, and the stacks that are built on it.

| Part | Job |
|---|---|
| `lazy/` | Core: lazy tensors, their views, and the step that executes what is pending |
| `lowerings/` | Core: each ATen operator as graph nodes. **Add an operator here**; see its `__init__.py` |
| `dispatch/` | Core: the device's kernels. **Refuse an operator's arguments** in `xla/rules/refusals.py` |
| `tracing/` | Compile a function to a NEFF, and wrap that in a ScriptModule |
| `xla/`, `inference/`, `inf1/` | The APIs of `torch_xla`, `torch_neuronx` and `torch_neuron` |
| `native/` | The `neuron` device of native PyTorch, which uses the core only to lower operators |
| `private.py`, `patches.py` | What we read from PyTorch's private API, and what we replace in PyTorch |

To refuse an operator whatever its arguments, add a row in `compiler/refusals.py`.
"""
