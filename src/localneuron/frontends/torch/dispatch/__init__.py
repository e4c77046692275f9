"""The kernels of the `xla` device, which PyTorch's dispatcher calls for each operator.

| Module | Job |
|---|---|
| `device` | Registers the kernels, and has those that allocate, copy or read tensors |
| `recorder`, `fragments` | Record most operators, by way of `lowerings/` |
| `view_kernels` | Handles the operators that alias tensors |
| `rules` | Where a stack adds its own refusals and CPU fallbacks. torch-xla's are in `xla/rules/` |
"""
