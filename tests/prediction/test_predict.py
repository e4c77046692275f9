"""`localneuron.predict`, against sums done by hand and the rules of the hardware."""

import json

import pytest
import torch
from torch import nn

import localneuron
import torch_neuronx
from localneuron.compiler.cost import Machine, estimate
from localneuron.compiler.cost.stages import Collective
from localneuron.compiler.cost.timing import collective_seconds
from localneuron.compiler.program import Program
from localneuron.graph import ops
from localneuron.graph.ir import Graph
from localneuron.graph.types import TensorType
from localneuron.targets.instances import INSTANCE_TYPES
from support import EXACT, members_of

MiB, GiB = 2**20, 2**30


def meta(*shape, dtype=None):
    return torch.empty(shape, dtype=dtype, device="meta")


def mlp():
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(1024, 8192), nn.GELU(), nn.Linear(8192, 256))


def test_the_figures_agree_with_each_other():
    found = localneuron.predict(mlp(), meta(16, 1024), instance="inf2.xlarge")
    assert found.fits and found.warnings == []
    assert found.latency_range_ms[0] < found.latency_ms < found.latency_range_ms[1]
    assert found.flops == 2 * 16 * 8192 * (1024 + 256)
    assert found.hbm_categories["weights"] == pytest.approx(
        8192 * (1024 + 256) * 2 + (8192 + 256) * 4, abs=64
    )
    assert found.hbm_bytes == sum(found.hbm_categories.values())
    assert 2 * 16 / found.latency_ms * 1e3 < found.throughput <= 2 * 16 / found.device_ms * 1e3
    assert found.cost_per_million == pytest.approx(1e6 / found.throughput * 0.7582 / 3600)
    assert sum(layer.ms for layer in found.layers) == pytest.approx(found.device_ms)
    assert (found.layers[0].name, found.layers[0].bound) == ("0", "dma")


def test_the_neff_holds_the_same_prediction(tmp_path):
    model, x = nn.Linear(300, 200), torch.zeros(50, 300)
    torch_neuronx.trace(model, x, compiler_workdir=tmp_path)
    schedule = json.loads(members_of((tmp_path / "graph.neff").read_bytes())["sg00/schedule.json"])
    real, empty = localneuron.predict(model, x), localneuron.predict(model.to("meta"), x.to("meta"))
    assert real.device_ms == empty.device_ms == pytest.approx(schedule["elapsed"] * 1e3)


def test_nothing_beats_the_roofline_and_fp32_is_slower():
    inputs = meta(4096, 4096), meta(4096, 4096)
    bf16, fp32 = (localneuron.predict(torch.mm, inputs, compiler_args=flags) for flags in ("", EXACT))
    assert 1 < bf16.device_ms / (2 * 4096**3 / 92e9) < 2 and 3 < fp32.device_ms / bf16.device_ms < 4
    assert bf16.bottleneck == "host"


def test_a_partial_tile_costs_a_whole_one():
    def layer_ms(depth):
        return localneuron.predict(
            lambda x, y: (x @ y).sum(), (meta(4096, depth), meta(depth, 4096)), compiler_args=EXACT
        ).device_ms

    assert layer_ms(129) > 1.5 * layer_ms(128) and layer_ms(256) < 1.1 * layer_ms(129)


def test_the_boundary_of_memory_is_exact():
    def of(size):
        inputs = tuple(meta(each, dtype=torch.int8) for each in (3 * GiB, 3 * GiB, size))
        return localneuron.predict(lambda *xs: tuple(x.clone() for x in xs), inputs, "trn1.2xlarge")

    # The inputs and the outputs are all that it holds, beside the runtime's own code.
    most = (4 * GiB - 96 * MiB) // 2
    assert of(most).fits and of(most).hbm_bytes == 16 * GiB
    assert not of(most + 1).fits and "a core has 16.0 GiB" in of(most + 1).warnings[0]


def test_documented_limits_give_warnings():
    wide = nn.Linear(65536, 65536, device="meta")
    warnings = " ".join(localneuron.predict(wide, meta(20000, 65536), "trn2.48xlarge").warnings)
    assert "inline_weights_to_neff=False" in warnings and "limit of 5,000,000" in warnings
    assert "Trainium2 has only" in warnings
    assert "neuron-cc" in localneuron.predict(mlp(), meta(1, 1024), "inf1.xlarge").warnings[0]


def test_bad_arguments_and_refused_operators_raise():
    with pytest.raises(ValueError, match="no instance type is called"):
        localneuron.predict(mlp(), meta(1, 1024), "p4d.24xlarge")
    with pytest.raises(ValueError, match="--target trn2"):
        localneuron.predict(mlp(), meta(1, 1024), "inf2.xlarge", "--target trn2")
    with pytest.raises(RuntimeError, match="no sorting"):
        localneuron.predict(torch.sort, meta(8))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:0] @ x,
        lambda x: x.sum(),
        lambda x: (x, torch.ones(3, device=x.device)),
        lambda x: x.topk(3).values.cumsum(0).flip(0),
        lambda x: x.index_add(0, x[0].long(), x),
        lambda x: nn.functional.conv_transpose2d(
            x[None, :, :, None], x[:, :2, None, None], stride=2, groups=2
        ),
        lambda x: nn.functional.max_pool1d(nn.functional.conv1d(x[None], x[:, None, :3], groups=8), 2),
    ],
)
def test_odd_graphs_have_a_time(function):
    assert 0 < localneuron.predict(function, meta(8, 8)).latency_ms < 1


def test_a_loop_costs_each_of_its_turns():
    def schedule(turns):
        x = ops.parameter(TensorType((512, 512), "bf16"))
        graph = Graph([x], ops.repeat(turns, lambda i, y: [ops.matmul(y, x)], [x]))
        return estimate(Program.of(graph), Machine.of(INSTANCE_TYPES["trn1.2xlarge"]))[1]

    assert schedule(100).flops == 100 * 2 * 512**3 and 1.9 < schedule(200).seconds / schedule(100).seconds < 2


def test_collectives_follow_the_topology():
    def seconds(instance, ranks):
        return collective_seconds(Collective("all_reduce", GiB, ranks), Machine.of(INSTANCE_TYPES[instance]))

    assert seconds("trn1.32xlarge", 2) == pytest.approx(18.93e-3, rel=0.1)  # nccom-test, in the manual.
    assert seconds("trn1.32xlarge", 32) < seconds("inf2.48xlarge", 24) < seconds("inf2.48xlarge", 22)
