"""Limits that the compiler is known to have are refused, and those that it may have are warned of."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import localneuron
import torch_neuronx
from localneuron import errors
from localneuron.compiler import flags
from localneuron.compiler.inf1 import flags as inf1_flags
from localneuron.device.tuning import note_tuning
from localneuron.errors import DeviceError, DeviceWarning
from localneuron.simulations import current_simulation

FP8 = "--internal-hlo2tensorizer-options=--experimental-unsafe-fp8e4m3fn-as-fp8e4m3"


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def compile_only(function, *inputs, **keywords):
    return torch_neuronx.trace(function, inputs, compiler_args="--target=trn1", cpu_backend=True, **keywords)


def notices_of(action, *arguments):
    with errors.witnessing() as notices, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        action(*arguments)
    return notices


def test_a_tensor_of_4_gib_is_refused_in_every_role():
    table, ids = nn.Embedding(2**20, 2**10, device="meta"), meta(2, dtype=torch.long)
    for name, attempt in {
        "input0": lambda: compile_only(torch.sum, meta(2**30)),
        "output0": lambda: compile_only(lambda x: x.repeat(2**29), meta(2)),
        "weight": lambda: compile_only(table, ids),
        "cause: weight": lambda: compile_only(table, ids, inline_weights_to_neff=False),
    }.items():
        with pytest.raises(DeviceError, match=f"(?s)failed with 70.*less than 4 GB.*{name} is a"):
            attempt()
    prediction = localneuron.predict(table, ids)
    assert not prediction.fits and "4 GiB or more" in prediction.warnings[0]


@pytest.mark.filterwarnings("ignore::localneuron.errors.DeviceWarning")
def test_what_takes_less_than_4_gib_on_the_device_compiles():
    compile_only(torch.sum, meta(2**30 - 1))
    compile_only(
        nn.Embedding(2**19, 2**10, device="meta"), meta(2, dtype=torch.long), inline_weights_to_neff=False
    )
    compile_only(lambda x, unused: x + 1, meta(2), meta(2**30))
    compile_only(nn.Linear(2**15, 2**15, bias=False, device="meta"), meta(1, 2**15))  # It is stored as bf16.


def test_a_large_intermediate_only_warns():
    with pytest.warns(DeviceWarning, match="intermediate tensor of 4 GB"):
        compile_only(lambda x: (x @ x.T) @ x, meta(2**16, 8))


def test_too_many_instructions_only_warn():
    with pytest.warns(DeviceWarning, match="XTP002"):
        compile_only(lambda x: x @ x @ x @ x @ x @ x @ x, meta(24000, 24000))


INDICES = torch.tensor([0, 1, 1, 0])
DOUBTFUL = {
    "EVRF010": (
        lambda x: F.conv_transpose1d(x, x.new_ones(1, 1, 2), stride=2, dilation=2),
        torch.ones(1, 1, 4),
    ),
    "EVRF013": (lambda x: x.topk(2).values, INDICES),
    "EVRF016": (lambda x: x.scatter_reduce(0, x, x, "sum"), INDICES),
    "EVRF022": (lambda x: x >> 1, INDICES.short()),
    "EVRF051": (lambda x: x.to(torch.float8_e4m3fn).float(), torch.ones(2)),
}


@pytest.mark.parametrize("code", DOUBTFUL)
def test_what_later_releases_refuse_warns_at_its_line(code):
    function, x = DOUBTFUL[code]
    [notice] = notices_of(compile_only, function, x)
    assert (notice.kind, notice.source.file) == ("may-refuse", __file__) and code in notice.cause


def test_similar_operators_that_later_releases_accept_do_not_warn():
    def function(x, ids):
        spread = F.conv_transpose1d(x, x.new_ones(1, 1, 2), stride=2)
        return (
            spread,
            ids.float().topk(2).values,
            x.topk(2, largest=False).indices,
            ids.int() >> 1,
            ids.argmax(),
        )

    assert not notices_of(compile_only, function, torch.ones(1, 1, 4), INDICES)


def test_the_fp8_flag_reads_e4m3fn_as_e4m3():
    x = torch.tensor([0.5, -240, 256, 448]).to(torch.float8_e4m3fn)
    with warnings.catch_warnings():
        warnings.simplefilter("error", DeviceWarning)
        traced = torch_neuronx.trace(
            lambda x: (x.float(), x.float().to(x.dtype).float()), x, compiler_args=FP8
        )
    for result in traced(x):
        torch.testing.assert_close(result, torch.tensor([0.5, -240, torch.inf, torch.nan]), equal_nan=True)


@pytest.mark.parametrize(
    "text",
    [
        "--no-internal-hlo-remat",
        "--internal-max-instruction-limit 20000000",
        "--internal-enable-dge-levels vector_dynamic_offsets spill_reload io",
        "--internal-hlo2tensorizer-options '--verify-hlo=true --fuse-dot-logistic=false'",
        "--internal-backend-options ' --a --b'",
        "--internal-threshold -1",
        "--enable-experimental-spmd",
    ],
)
def test_an_internal_flag_takes_its_values_and_nothing_else(text, tmp_path):
    (model := tmp_path / "model.hlo").touch()
    with pytest.warns(DeviceWarning, match="has no effect here") as seen:
        options, models = flags.parse_exactly([*flags.split(text), str(model), "--auto-cast", "none"])
        assert flags.parse_exactly(flags.split(f"{text} --auto-cast all"))[0].auto_cast == "all"
    assert (options.auto_cast, models, len(seen)) == ("none", [str(model)], 2)


def test_only_tuning_flags_with_unusual_values_get_a_note(monkeypatch):
    def noted(action, *arguments):
        return [n.text.split()[-1] for n in notices_of(action, *arguments) if n.kind == "ignored-option"]

    assert noted(flags.parse_exactly, ["-O1", "--model-type=transformer"]) == ["--model-type", "--optlevel"]
    assert noted(inf1_flags.parse, ["--static-weights"]) == ["--static-weights"]
    assert not noted(
        flags.parse_exactly, ["-O2", "--model-type=generic", "--enable-fast-loading-neuron-binaries"]
    )
    monkeypatch.setenv("NEURON_FUSE_SOFTMAX", "1")
    monkeypatch.setenv("NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS", "0")
    assert noted(note_tuning, current_simulation()) == ["NEURON_FUSE_SOFTMAX"]


def test_logical_cores_of_two_warn_on_another_chip_than_trn2():
    assert notices_of(flags.parse_exactly, ["--target=trn1", "--lnc=2"])
    assert not notices_of(flags.parse_exactly, ["--target=trn1", "--lnc=1"])
    assert not notices_of(flags.parse_exactly, ["--target=trn2", "--lnc=2"])
