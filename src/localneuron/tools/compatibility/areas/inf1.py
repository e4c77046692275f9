"""Inf1: `torch.neuron`, `neuron-cc` and MXNet."""

from localneuron.compiler.inf1.flags import FLAGS
from localneuron.tools.compatibility.behaviours import DEPARTURE, INFERRED, LOG, MANUAL

NOT_BUILT = [
    (
        "MXNet itself: `import mxnet`, `mxnet.contrib.neuron`, and `mx_neuron.compile` of a Gluon block",
        "The import fails, and a block is a `TypeError`. Export it, and compile its files.",
    ),
    (
        "MXNet's sparse arrays, channels-last layouts, `same` pooling, projected, clipped or variable-length "
        "`RNN`, and rarer operators that Inf1 leaves to the CPU, such as those of detection",
        "`NotImplementedError`, which names the nodes.",
    ),
    ("`neuron-cc` on a URI other than `file://`", "An error. Download the file first."),
]

BEHAVIOURS = {
    "Inf1": [
        ("`torch.neuron.trace` compiles the listed operators, and leaves the others to the CPU.", MANUAL),
        ("In-place forms, and what PyTorch 1.13 recorded as listed operators, count as listed.", INFERRED),
        ("Operators on sizes are not counted, and results that no input changes are constants.", INFERRED),
        ("What follows an operator whose shape depends on data stays on the CPU.", DEPARTURE),
        ("A whole model below `minimum_segment_size` is compiled, with a warning.", INFERRED),
        ("A sub-graph that fails to compile runs on the CPU. If none compiles, the trace is aborted.", LOG),
        ("`compiler_timeout` is compared with this compiler's time, once a sub-graph is done.", DEPARTURE),
        ("`dynamic_batch_size` fails at the trace if a sub-graph's dimension 0 is not the batch.", DEPARTURE),
        ("`FLOAT32_TO_FLOAT16` narrows the model's inputs and outputs, and nothing within it.", INFERRED),
        ("`compiler_workdir` has `graph_def.neff` and HLO for each sub-graph, and no GraphDef.", DEPARTURE),
        ("A `subgraph_builder_function`'s node has `name` and `type`; its name is a string.", INFERRED),
        ("An LSTM over a packed sequence compiles if that is only unpacked, and pads to the end.", MANUAL),
        ("`analyze_model` returns the keys of TensorFlow's.", INFERRED),
        ("`torch.neuron.is_available()` is false, as libraries read it as a newer device's.", DEPARTURE),
        ("With no instance named, a process that loads a model for Inf1 is on an `inf1.6xlarge`.", DEPARTURE),
        ("On a later chip, a call of an Inf1 model raises, where it would return a constant.", DEPARTURE),
        ("A pipeline's cores share its memory and time evenly. Its values are those of one core.", INFERRED),
        ("`neuron-cc` casts every fp32 operator to bf16, unless `--fast-math` says otherwise.", MANUAL),
        ("`neuron-cc --framework MXNET` refuses a graph with an unlisted operator, and names it.", INFERRED),
        ("A NEFF's tensors are `input0` and `output0` onwards, in the order of `--io-config`.", DEPARTURE),
        ("`mx_neuron` also loads, saves and binds checkpoints, in MXNet's place.", DEPARTURE),
        ("The check-model scripts have the manual's tables and totals, under shorter notes.", DEPARTURE),
    ]
}

NO_EFFECT = [
    (
        "`torch.neuron.trace`: `check_trace`, `check_inputs`, `check_tolerance`, `optimize`",
        "The model is traced once.",
    ),
    ("`torch.neuron.analyze_model`: the keywords of `trace`", "It reports on the operator list alone."),
    ("`args_grad`, `grad_req` of an MXNet symbol's `bind`", "Inf1 computes no gradient."),
    *(
        ("`neuron-cc` " + ", ".join(f"`{name}`" for name in flag.names), why.capitalize()[0] + why[1:])
        for flag in FLAGS
        if (why := flag.effect.removeprefix("No effect: ")) != flag.effect
    ),
]
