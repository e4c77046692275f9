"""`torch.compile(backend="neuron")`.

Dynamo captures a graph and AOTAutograd splits it into a forward and a backward graph of ATen operators. At
its first call each is lowered, compiled to a NEFF and loaded, as a step of the `xla` device is.

| Module | Job |
|---|---|
| `install`, `dynamo` | Adapt Dynamo: static shapes, the choice of backend, and what it must not trace |
| `forced_breaks` | The calls at which the backend breaks a graph |
| `aot` | The backend: its arguments, and AOTAutograd |
| `layouts` | How a graph's strided inputs and outputs map to a NEFF's row-major ones |
| `activations` | What a forward graph saves for its backward graph |
| `fx_lowering`, `collectives` | An FX graph as a program |
| `neffs`, `artifacts` | Compiler flags, the NEFF cache, `compile_only`, and the files kept for debugging |
| `execution`, `graphs` | Executing a program on device tensors, and the callable that AOTAutograd gets |
| `in_place` | Overwriting large tensors without a copy |
| `nki_kernels`, `nki_tracing` | NKI kernels on device tensors, `nki_op` and `wrap_nki` |
| `observing` | What `localneuron check` learns of graph breaks and recompiles |
| `api`, `metrics`, `errors` | `torch_neuronx.compiler` and `torch_neuronx.neuron_dynamo_backend` |

These modules use Dynamo's private API, and only they do.
"""
