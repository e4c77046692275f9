import threading

import pytest
import torch
from safetensors.torch import load_file, save_model
from torch import nn

import torch_neuronx
from inference.support import Parent, close, loaded, mlp, saved, traced
from localneuron.errors import DeviceWarning
from torch_neuronx import DataParallel, replace_weights

X = torch.linspace(-1, 1, 8).view(2, 4)


def separated(model, example=X):
    return traced(model, example, inline_weights_to_neff=False)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.head.weight = self.words.weight
        self.unused = nn.Linear(1, 1)
        self.register_buffer("scale", torch.rand(4))
        self.register_buffer("offset", torch.arange(4.0), persistent=False)

    def forward(self, x):
        return self.head(self.words(x) * self.scale) + self.offset


@pytest.mark.parametrize("form", [lambda model: model, nn.Module.state_dict])
def test_replacing_takes_a_copy(form):
    old, new = Tied(), Tied()
    trace, before, after = separated(old), old(X), new(X)
    other = loaded(saved(trace))
    trace(X)
    assert replace_weights(trace, form(new)) is None
    new.scale.zero_()
    close(trace(X), after)
    close(loaded(saved(trace))(X), after)
    close(other(X), before)
    close(old(X), before)


def test_safetensors_keeps_one_name_of_tied_weights(tmp_path):
    trace, new = loaded(saved(separated(Tied()))), Tied()
    save_model(new, tmp_path / "new.safetensors")
    weights = load_file(tmp_path / "new.safetensors")
    assert "words.weight" not in weights
    replace_weights(trace, weights)
    close(trace(X), new(X))


@pytest.mark.parametrize(
    "key, value, kind, text",
    [
        ("head.bias", torch.ones(5), RuntimeError, "at input head.bias: received 5, expected 4"),
        ("head.bias", torch.ones(4).half(), RuntimeError, "received torch.float16"),
        ("head.bias", [1, 2, 3, 4], TypeError, "dense tensor"),
        ("head.bias", None, ValueError, "Missing key.* head.bias"),
        ("head.weight", torch.ones(4, 4), ValueError, "Tied weights"),
    ],
)
def test_bad_weights_change_nothing(key, value, kind, text):
    model = Tied()
    trace, weights = separated(model), {**Tied().state_dict(), key: value}
    with pytest.raises(kind, match=text):
        replace_weights(trace, {key: value for key, value in weights.items() if value is not None})
    close(trace(X), model(X))


def test_inlined_weights_only_warn():
    model = mlp()
    trace = traced(model, X)
    with pytest.warns(DeviceWarning, match="no separated weights"):
        replace_weights(trace, mlp())
    close(trace(X), model(X))


def test_nested_models_take_their_own_keys_or_their_parents():
    parent, new, newer = torch.jit.script(Parent(separated(mlp()))), mlp(), mlp()
    replace_weights(parent, Parent(new))
    close(parent(X), new(X) + 1)
    parallel = DataParallel(parent)
    replace_weights(parallel, newer)
    close(parallel(X.repeat(4, 1)), newer(X.repeat(4, 1)) + 1)


def test_a_model_traced_without_data_can_be_given_some():
    trace, new = separated(mlp().to("meta")), mlp()
    replace_weights(trace, new)
    close(trace(X), new(X))


def test_weights_that_were_loaded_in_inference_mode():
    with torch.inference_mode():
        trace = loaded(saved(separated(mlp())))
    for new in (mlp(), mlp()):
        with torch.inference_mode():
            replace_weights(trace, new)
        close(trace(X), new(X))


def test_a_call_never_sees_a_mixture():
    models = [nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))) for _ in range(2)]
    trace, answers, finished = separated(models[0]), [], threading.Event()

    def call():
        while not finished.is_set() or not answers:
            answers.append(trace(X))

    caller = threading.Thread(target=call)
    caller.start()
    try:
        for turn in range(200):
            replace_weights(trace, models[turn % 2])
    finally:
        finished.set()
        caller.join()
    expected = [model(X) for model in models]
    assert all(any(torch.allclose(answer, each, atol=1e-5) for each in expected) for answer in answers)


@pytest.mark.parametrize("through", [lambda x: x, lambda x: x.data, lambda x: torch.from_numpy(x.numpy())])
def test_weights_that_are_overwritten_in_place_take_effect(through):
    trace, new = torch_neuronx.trace(mlp(), X, inline_weights_to_neff=False), mlp()
    trace(X)
    for held, weight in zip(trace.parameters(), new.parameters(), strict=True):
        through(held).copy_(weight.detach())
    close(trace(X), torch_neuronx.trace(new, X)(X))


def test_each_weight_name_without_a_number_is_a_key_of_the_state_dict():
    """optimum-neuron replaces weights by this rule."""
    model = Tied()
    names = [name.replace("->", ".") for name, _ in separated(model).weights.named_parameters()]
    plain = {name for name in names if not name[-1].isdigit()}
    assert "scale" in plain and plain <= model.state_dict().keys() and len(names) == len(plain) + 1
