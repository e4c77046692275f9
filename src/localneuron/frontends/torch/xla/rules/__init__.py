"""torch-xla's rules for the operators that a program calls.

| Module | Job |
|---|---|
| `refusals`, `cpu_operands` | The arguments that torch-xla refuses or miscomputes |
| `views` | The views and resizes that it refuses or gets wrong |
| `coercions` | The arguments that torch-xla accepts and PyTorch does not |
| `fallback` | The operators that torch-xla runs on the CPU |
| `stack` | Gives them to the core |
"""
