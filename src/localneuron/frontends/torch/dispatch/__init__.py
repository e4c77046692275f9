"""The kernels of the `xla` device, which PyTorch's dispatcher calls for each operator.

| Module | Job |
|---|---|
| `device` | Registers the kernels, and has those that allocate, copy or read tensors |
| `recorder`, `fragments` | Record most operators, by way of `lowerings/` |
| `view_kernels` | Handles the operators that alias tensors |
| `refusals`, `cpu_operands` | The arguments that torch-xla refuses or miscomputes |
| `coercions` | The arguments that torch-xla accepts and PyTorch does not |
| `fallback` | The operators that torch-xla runs on the CPU |
"""
