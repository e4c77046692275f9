import json
import logging

import pytest
import torch
from torch import nn

import torch_neuronx
from inference.support import EXACT, Sorter, accumulator, close, executions, loaded, saved, traced
from localneuron.errors import NotBuiltError
from localneuron.simulations import current_simulation
from torch_neuronx import PartitionerConfig, analyze

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")

X = torch.linspace(-1, 1, 8).view(2, 4)


def partitioned(model, example=X, **config):
    return traced(model, example, partitioner_config=PartitionerConfig(**config))


def test_analyze_counts_operators_by_their_torchscript_names():
    report = json.loads(json.dumps(analyze(Sorter(), X)))
    [unsupported] = report.pop("unsupported_operators")
    assert report.pop("neuronx_cc_version").startswith("2.19")
    assert report == {
        "torch_neuronx_version": torch_neuronx.__version__,
        "support_percentage": "80.00%",
        "supported_operators": {"aten::linear": 2, "aten::relu": 1, "aten::log_softmax": 1},
    }
    assert (unsupported["kind"], unsupported["failureAt"]) == ("aten::sort", "neuronx-cc")
    assert "support.py(" in unsupported["call"].splitlines()[0] and "/torch/" not in unsupported["call"]
    assert "Float(2, 6" in unsupported["opGraph"] and "= aten::sort(" in unsupported["opGraph"]
    assert not current_simulation().cores.held


def test_support_depends_on_the_arguments():
    def func(x):
        return torch.fft.fft(x).sqrt(), x.sqrt(), x.nonzero(), x[torch.tensor([True, False])]

    report = analyze(func, X.abs())
    assert [(each["kind"], each["failureAt"]) for each in report["unsupported_operators"]] == [
        ("aten::fft_fft", "neuronx-cc"),
        ("aten::sqrt", "neuronx-cc"),
        ("aten::nonzero", "Lowering to HLO"),
    ]
    assert report["supported_operators"]["aten::sqrt"] == report["supported_operators"]["aten::index"] == 1


def test_analyze_keywords(tmp_path):
    report = analyze(Sorter(), X, tmp_path / "kept", additional_ignored_ops={"aten::sort"}, max_workers=1)
    assert (report["support_percentage"], report["unsupported_operators"]) == ("100.00%", [])
    assert len(list(tmp_path.glob("kept/*/model/graph.hlo"))) == 4
    analyze(Sorter(), X, tmp_path / "cleaned", cleanup=True, is_hf_transformers=True)
    assert not (tmp_path / "cleaned").exists()


def test_analyze_leaves_the_model_and_the_example_alone():
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4)), X.clone()
    analyze(model, x)
    assert torch.equal(x, X) and not model[1].running_mean.any() and model[1].num_batches_tracked == 0


@torch.library.custom_op("inference_tests::twice", mutates_args=(), device_types="cpu")
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def test_an_unbuilt_operator_is_neither_called_unsupported_nor_moved_unasked():
    def func(x):
        return twice(x + 1) - 1

    for use in (analyze, partitioned):
        with pytest.raises(NotBuiltError, match="supports inference_tests::twice is not known"):
            use(func, X)
    close(partitioned(func, ops_to_partition={"inference_tests::twice"})(X), func(X))


def test_the_partitions_are_logged_and_the_cpus_are_warned_of(caplog):
    model, x = Sorter(), torch.randn(2, 4)
    with caplog.at_level(logging.INFO, "Neuron"):
        trace = partitioned(model, ops_to_partition={"aten::log_softmax"})
    close(trace(x), model(x))
    assert sum(executions(lambda: trace(x))) == 2
    assert {"80.00% of arithmetic operations (4 of 5) are supported", "Num Partitions: 4"} < {
        *caplog.messages
    }
    assert "Creating Partition #2 for device: Device.CPU" in caplog.messages
    warned = [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]
    assert sorted(message.split()[1] for message in warned) == ["aten::log_softmax", "aten::sort"]


def test_the_devices_partitions_have_its_rounding(tmp_path):
    model, x = Sorter(), torch.randn(2, 4)
    rounded = torch_neuronx.trace(model, x, partitioner_config=PartitionerConfig())
    assert 1e-4 < (rounded(x) - model(x)).abs().max() < 5e-2
    config = PartitionerConfig(trace_kwargs={"compiler_args": EXACT, "compiler_workdir": tmp_path})
    close(torch_neuronx.trace(model, x, partitioner_config=config)(x), model(x))
    assert sorted(path.parent.name for path in tmp_path.glob("*/*.neff")) == ["partition_1", "partition_3"]


@pytest.mark.parametrize(
    "met, missed, text",
    [
        ({"max_subgraph_count": 3}, {"max_subgraph_count": 2}, "found 3 subgraphs which exceeds"),
        ({"min_subgraph_size": 1}, {"min_subgraph_size": 2}, "a subgraph of 1 operators"),
        ({"model_support_percentage_threshold": 0.8}, {"min_operator_percentage_threshold": 0.81}, "80.00%"),
    ],
)
def test_limits(met, missed, text):
    partitioned(Sorter(), **met)
    with pytest.raises(ValueError, match=text):
        partitioned(Sorter(), **missed)


@pytest.mark.parametrize(
    "name, value",
    [
        ("model_support_percentage_threshold", 50),
        ("min_subgraph_size", 0),
        ("max_subgraph_count", -2),
        ("ops_to_partition", "aten::sort"),
        ("trace_kwargs", {"compiler_flags": ""}),
        ("analyze_parameters", {"cleanup": True}),
    ],
)
def test_bad_configurations(name, value):
    with pytest.raises(ValueError, match=f"Invalid {name}"):
        PartitionerConfig(**{name: value})


def view_made_before_the_cut(x):
    y = x * 2
    column = y[:, 0]
    smallest = x.sort()[0][:, 0]
    column += smallest
    return y + 1


def written_on_both_sides(x):
    y = torch.zeros(x.shape, device=x.device)
    y[0] = x[1]
    y[1] = x.sort()[0][0]
    return y.relu_(), y * 3


def input_is_written(x):
    x.add_(1)
    return x.sort()[0] * 2


def sized_by_data(x):
    chosen = (x * 2)[x > 0]
    mean = (chosen + 1).sum() / chosen.shape[0]
    return chosen.exp(), x - mean, torch.ones(chosen.size(0))


def length_from_data(x):
    return torch.arange((x > 0).sum()) + 1, (x + 1).sort()[0]


def through_complex_numbers(x):
    return torch.fft.irfft(torch.fft.rfft(x + 1) * 2).tanh()


def structured(x):
    first, second = (x + 1).split(2, 1)
    order = torch.cat([second, first], 1).argsort(1)
    return {"both": (x.gather(1, order), x)}, [first, x], torch.full((2,), 3.0)


def constant_mask_crosses_the_cut(x):
    mask = torch.arange(4, device=x.device) % 2 == 0
    return x.sort()[0][:, mask] + torch.tensor([1.0, 2.0])


LAYER = nn.Linear(4, 4)


def reaches_for_a_module(x):
    return LAYER(LAYER(x).sort()[0]).view(x.size(0) * 2, -1)


@pytest.mark.parametrize(
    "func",
    [
        view_made_before_the_cut,
        written_on_both_sides,
        input_is_written,
        sized_by_data,
        length_from_data,
        through_complex_numbers,
        structured,
        constant_mask_crosses_the_cut,
        reaches_for_a_module,
        torch.relu,
    ],
)
def test_a_partitioned_function_follows_new_inputs(func):
    trace = partitioned(func, model_support_percentage_threshold=0)
    for each in (trace, loaded(saved(trace))):
        for shift in (-1, 0, 1):
            x = torch.randn(2, 4) + shift
            ours, theirs = x.clone(), x.clone()
            close((each(ours), ours), (func(theirs), theirs))
    assert sum(executions(lambda: trace(x))) > 0


def test_dynamic_batching_reaches_the_cpus_sizes():
    def func(x):
        return (x + 1).view(x.size(0), 2, 2).sort()[0].view(x.size(0), -1)

    trace = partitioned(func, ops_to_partition={"aten::view"})
    x = torch.randn(5, 4)
    close(torch_neuronx.dynamic_batch(trace)(x), func(x))


def test_weights_are_replaced_on_both_sides():
    config = {"trace_kwargs": {"inline_weights_to_neff": False}, "ops_to_partition": {"aten::layer_norm"}}
    old, new = (nn.Sequential(Sorter(), nn.LayerNorm(3)) for _ in range(2))
    nn.init.normal_(new[1].weight)
    trace = loaded(saved(partitioned(old, **config)))
    torch_neuronx.replace_weights(trace, new)
    close(trace(X), new(X))


def test_state_with_cpu_operators_is_not_built():
    model, aliases = accumulator(4)
    config = PartitionerConfig(ops_to_partition={"aten::mul"})
    with pytest.raises(NotBuiltError, match="State in a partitioned model"):
        traced(model, X[0], input_output_aliases=aliases, partitioner_config=config)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 2


class Spotter(nn.Module):
    """TorchScript has its own names for convolutions, and the CPU its own kernel for the encoder."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(2, 4, 3, padding="same"), nn.ConvTranspose2d(4, 4, 2, 2)
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, image):
        tokens = self.up(self.down(image)).flatten(2).mT
        return Doubled.apply(self.encoder(tokens)).sort()[0]


def test_convolutions_attention_and_custom_functions_stay_on_the_device():
    model, x = Spotter().eval(), torch.randn(1, 2, 3, 3)
    report = analyze(model, x)
    assert [each["kind"] for each in report["unsupported_operators"]] == ["aten::sort"]
    assert {"aten::_convolution", "aten::layer_norm", "aten::mul"} < set(report["supported_operators"])
    close(partitioned(model, torch.zeros_like(x))(x), model(x))
    assert torch.backends.mha.get_fastpath_enabled()


@pytest.mark.parametrize(
    "form",
    [
        torch.jit.script,
        lambda model: loaded(saved(torch.jit.trace(model, X))),
        lambda model: nn.Sequential(torch.jit.trace(model, X)),
    ],
    ids=["scripted", "traced and loaded", "inside a module"],
)
def test_torchscript_models_are_analyzed_and_partitioned(form):
    model, x = Sorter().eval(), torch.randn(2, 4)
    given = form(model)
    assert analyze(given, X)["supported_operators"] == analyze(model, X)["supported_operators"]
    close((partitioned(given)(x), given(x)), (model(x), model(x)))


@pytest.mark.parametrize("pack", [tuple, list, lambda items: dict(zip("ab", items, strict=True))])
def test_the_results_of_a_traced_part_stay_on_the_device(pack):
    inner = torch.jit.trace(lambda x: pack([x + 1, x * 2]), X, strict=False)

    def func(x):
        results = inner(x)
        first, second = results.values() if isinstance(results, dict) else results
        return (first - second).sort()[0]

    assert analyze(func, X)["supported_operators"] == {"aten::add": 1, "aten::mul": 1, "aten::sub": 1}
    close(partitioned(func, max_subgraph_count=2)(-X), func(-X))


@pytest.mark.filterwarnings("error::localneuron.errors.DeviceWarning")
def test_what_a_partition_takes_only_for_its_type_is_no_unused_input():
    def func(x):
        return (x.sort()[0] * 2).type_as(x)

    close(partitioned(func)(-X), func(-X))


@pytest.mark.parametrize(
    ("read", "chosen"),
    [
        (lambda y: y.T.view(-1), {"aten::numpy_T", "aten::view"}),
        (lambda y: y.as_strided((3, 2), (2, 1)), {"aten::as_strided"}),
        (lambda y: y[1:].as_strided((3, 2), (2, 1)), {"aten::as_strided"}),
        (lambda y: y[1:].as_strided((3, 2), (2, 1)).sort()[0], set()),
    ],
)
def test_operators_that_depend_on_the_order_in_memory(read, chosen):
    def func(x):
        return read(x.t() * 2) + 1

    x = torch.randn(2, 4)
    close(partitioned(func, ops_to_partition=chosen)(x), func(x))


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def counted(x):
    return x + 1 if len(x[x > 0]) > 2 else x


def repeated(x):
    for _ in range(int(x.max())):
        x = x * 2
    return x


def written_through_a_view(x):
    total = torch.zeros(2)
    total[0] = x.sum()
    return x if total.sum() > 0 else -x


@pytest.mark.parametrize("func", [Branching(), counted, repeated, written_through_a_view])
def test_a_scripted_path_that_depends_on_data_is_not_built(func):
    with pytest.raises(NotBuiltError, match="that depends on data cannot be analyzed"):
        analyze(torch.jit.script(func), X)


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.repeats = nn.BatchNorm1d(4), 2

    def forward(self, x, mask: torch.Tensor | None = None):
        x = self.norm(x if mask is None else x * mask)
        rows = []
        for i in range(self.repeats):
            for row in x.unbind(0):
                rows.append(row * i if x.shape[1] > 3 and x.dtype == torch.float32 else row)
        stacked = torch.stack(rows).view([-1, x.size(0)])
        stacked.add_(1)
        ranked = stacked.sort(0)[0]
        return ranked[ranked > 1].sum() / len(ranked[ranked > 1]) + stacked


def test_a_scripted_path_that_shapes_settle_is_followed():
    model, x = Stacked().eval(), torch.randn(2, 4)
    report = analyze(script := torch.jit.script(model), X)
    assert report["supported_operators"]["aten::mul"] == 4
    assert {each["kind"] for each in report["unsupported_operators"]} == {"aten::sort", "aten::index"}
    close(loaded(saved(partitioned(script)))(x), model(x))


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.attention = nn.LSTM(4, 4), nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        x = self.lstm(x[None] * torch.tensor([1.0, 2.0, 3.0, 4.0], device=x.device))[0]
        return self.attention(x, x, x, need_weights=False)[0].sort()[0]


def test_scripted_layers_of_pytorch_are_partitioned_with_their_weights():
    script, other = torch.jit.script(Listener().eval()), Listener().eval()
    model = traced(script, X, partitioner_config=PartitionerConfig(), inline_weights_to_neff=False)
    torch_neuronx.replace_weights(model, other.state_dict())
    close(model(-X), other(-X))


def test_a_compiled_model_cannot_be_analyzed():
    with pytest.raises(NotBuiltError, match="inside its NEFF"):
        analyze(traced(nn.ReLU(), X), X)
