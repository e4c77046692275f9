"""The kernels of the `xla` device, which PyTorch's dispatcher calls for each operator.

| Module | Job |
|---|---|
| `device` | Registers the kernels |
| `recorder`, `fragments` | Record most operators, by way of `lowerings/` |
| `kernels`, `view_kernels` | Handle the operators that allocate, copy, read or alias tensors |
| `refusals`, `cpu_operands` | The arguments that torch-xla refuses or miscomputes |
| `coercions` | The arguments that torch-xla accepts and PyTorch does not |
| `fallback` | The operators that torch-xla runs on the CPU |
"""
