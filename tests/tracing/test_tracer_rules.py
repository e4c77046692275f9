"""A trace takes and returns what `torch.jit.trace` does, and does not check an input that it never reads."""

import dataclasses
import io
import warnings

import pytest
import torch

import torch_neuronx
from localneuron.errors import DeviceError, DeviceWarning

pytestmark = pytest.mark.filterwarnings("ignore:.*is deprecated", "ignore::torch.jit.TracerWarning")
X = torch.ones(2)
OUTPUTS = {
    "number": lambda x: (x + 1, 3),
    "none": lambda x: (x + 1, None),
    "text": lambda x: (x + 1, "label"),
    "nothing": lambda x: None,
    "numbers": lambda x: (x + 1, [1, 2]),
    "none in a dict": lambda x: {"a": x + 1, "b": None},
    "number in a dict": lambda x: {"a": x + 1, "b": 3},
    "tensor beside a tuple": lambda x: {"a": x + 1, "b": (x, x)},
    "unlike tuples": lambda x: {"a": (x + 1,), "b": (x, x)},
    "list in a dict": lambda x: {"a": [x + 1]},
    "dict in a dict": lambda x: {"a": {"b": x + 1}},
    "nested tuples in a dict": lambda x: {"a": ((x + 1, x),)},
    "int keys": lambda x: {1: x + 1},
    "tuples in a list": lambda x: [(x, x + 1), (x, x + 2)],
    "mixed list": lambda x: [(x, x + 1), x],
    "empty list": lambda x: (x + 1, []),
    "empty dict": lambda x: (x + 1, {}),
    "like tuples": lambda x: {"a": (x + 1, x), "b": (x, x + 2)},
    "all that is legal": lambda x: (x + 1, (), [x, x + 2], {"a": x + 3}, ((x + 4,),)),
}
INPUTS = {
    "empty list": [],
    "empty dict": {},
    "mixed list": [X + 1, (X + 2,)],
    "mixed dict": {"a": X + 1, "b": [X + 2]},
    "int keys": {1: X + 1},
    "lists in a list": [[X + 1], [X + 2]],
}


def assert_agrees(function, inputs):
    try:
        expected = torch.jit.trace(function, inputs, strict=False, check_trace=False)(*inputs)
    except RuntimeError as error:
        with pytest.raises(DeviceError) as caught:
            torch_neuronx.trace(function, inputs)
        rule = str(error).rpartition("\n:")[2].partition(". Found")[0].partition("! ")[0]
        assert rule[-45:] in str(caught.value)
    else:
        torch.testing.assert_close(torch_neuronx.trace(function, inputs)(*inputs), expected)


@pytest.mark.parametrize("name", OUTPUTS)
def test_outputs(name):
    assert_agrees(OUTPUTS[name], (X,))


@pytest.mark.filterwarnings("ignore:Received an input tensor")
@pytest.mark.parametrize("name", INPUTS)
def test_inputs(name):
    assert_agrees(lambda x, other: x + 1, (X, INPUTS[name]))


def test_the_partitioner_has_the_same_rules_but_gives_sizes_as_tensors():
    config = torch_neuronx.PartitionerConfig()
    with pytest.raises(DeviceError, match=r"outputs\['a'\] and outputs\['b'\] differ"):
        torch_neuronx.trace(OUTPUTS["number in a dict"], X, partitioner_config=config)
    assert torch_neuronx.trace(lambda x: (x + 1, x.shape[0]), X, partitioner_config=config)(X)[1] == 2


def test_a_decoder_of_transformers_warns_unless_its_config_asks_for_tuples():
    from transformers import GPT2Config, GPT2Model

    def warnings_of(**switches):
        config = GPT2Config(n_layer=1, n_embd=4, n_head=1, n_positions=4, vocab_size=8, **switches)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            torch_neuronx.trace(GPT2Model(config).eval(), torch.ones(1, 2, dtype=torch.long))
        return [str(each.message) for each in seen if each.category is DeviceWarning]

    [message] = warnings_of()
    assert "must have consistent type" in message and "use_cache=False" in message
    assert not warnings_of(use_cache=False) and not warnings_of(torchscript=True)


def test_an_object_among_the_outputs_or_one_tensor_given_twice_warns():
    result = dataclasses.make_dataclass("Result", ["scores"])
    with pytest.warns(DeviceWarning, match="may refuse an output of type Result"):
        assert torch_neuronx.trace(lambda x: result(x + 1), X)(X)["scores"].tolist() == [2, 2]
    with pytest.warns(DeviceWarning, match="one tensor twice"):
        assert torch_neuronx.trace(torch.sub, (X, X))(3 * X, X).tolist() == [2, 2]


def test_anything_may_stand_for_an_input_that_is_never_read():
    with pytest.warns(DeviceWarning, match="unused"):
        traced = torch_neuronx.trace(lambda a, x, b: x + 1, (torch.ones(5, 3), X, (torch.tensor(1),)))
    torch.jit.save(torch_neuronx.dynamic_batch(traced), file := io.BytesIO())
    for model in (traced, torch.jit.load(io.BytesIO(file.getvalue()))):
        for other in (None, torch.ones(7, dtype=torch.bool), torch.ones(5, 3), torch.ones(3, 5).T):
            assert model(other, X, (other,)).tolist() == [2, 2]
            assert model(other, torch.arange(3.0), (other,)).tolist() == [1, 2, 3]
    with pytest.raises(DeviceError, match="input #1, and received None"):
        traced(X, None, (X,))
