"""The functions of `nki.language`, and the rarer names of the other modules, against PyTorch and NumPy."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
from localneuron.errors import DeviceError
from nki_toplevel.bodies import into, normal, run, stored

X, Y = normal(8, 16), normal(8, 16, seed=1)
A, B = np.int32(X * 3), np.int32(abs(Y))


def derivative(function):
    return lambda x: torch.autograd.grad(function(x.requires_grad_()).sum(), x)[0]


def sigmoid_gelu(x):
    return x * torch.sigmoid(1.702 * x)


UNARY = {name: getattr(torch, name) for name in "abs ceil cos erf floor negative relu sigmoid sign".split()}
UNARY |= {name: getattr(torch, name) for name in "sin square tan tanh trunc logical_not".split()}
UNARY |= {name: getattr(functional, name) for name in "gelu mish silu softplus".split()}
UNARY |= {"gelu_apprx_sigmoid": sigmoid_gelu}
UNARY |= {f"{name}_dx": derivative(UNARY[name]) for name in "erf gelu gelu_apprx_sigmoid silu".split()}
UNARY |= {"gelu_apprx_tanh": lambda x: functional.gelu(x, approximate="tanh")}
BINARY = """add subtract multiply maximum minimum equal not_equal less less_equal greater greater_equal
logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor left_shift right_shift""".split()


@pytest.mark.parametrize("name", UNARY)
def test_a_unary_function_matches_pytorch(name):
    expected = UNARY[name](torch.tensor(X)).float()
    np.testing.assert_allclose(run(getattr(nl, name), X), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", BINARY)
def test_a_binary_function_matches_numpy(name):
    np.testing.assert_array_equal(run(getattr(nl, name), abs(A), B), getattr(np, name)(abs(A), B))


def of_scalar(make):
    nisa.scalar_store(tile := nl.ndarray((1, 1), nl.int32), make())
    return tile


def moved_through_registers():
    nisa.register_move(register := nisa.register_alloc(), nisa.register_alloc(7))
    return into(nisa.register_store, (1, 1), nl.int32, register)


def seeded(seed):
    seed(nl.full((1, 1), 5, nl.uint32))
    return nl.rand((8, 16), nl.float32)


def in_regions(x):
    nl.profiler_region_open("copy")
    with nl.no_reorder():
        first = nisa.tensor_copy(y := nl.empty_like(x), x, nisa.vector_engine)
        nisa.tensor_scalar(y, y, nl.bypass, engine=nisa.scalar_engine).depends_on(first)
    nl.profiler_region_close("copy")
    return y


def through_grids(x):
    shapes = {"tile_shape": (8, 4), "element_shape": (8, 16), "buffer": nl.sbuf, "dtype": x.dtype}
    tiles, blocks = nl.alloc_tiles(**shapes), nl.alloc_blocks(block_shape=(1, 2), **shapes)
    assert isinstance(tiles, nl.NkiTileGrid) and isinstance(blocks, nl.NkiBlockGrid)
    nisa.tensor_copy(tiles.data, x)
    nisa.tensor_copy(blocks[0, 1].data, tiles[0, 1:3].data)
    return blocks[0, 1].data


OTHERS = {
    "invert": (lambda x: nl.invert(x.view(nl.int32)), ~X.view(np.int32)),
    "prod": (lambda x: nl.prod(x, 1), X.prod(1, keepdims=True)),
    "abs_min": (lambda x: nl.abs_min(x, nl.full((8, 16), 0.5, nl.float32)), np.where(abs(X) < 0.5, X, 0.5)),
    "broadcast_to": (lambda x: nl.broadcast_to(x[:1], (4, 16)), X[[0] * 4]),
    "expand_dims": (lambda x: nl.expand_dims(x, 1), X[:, None]),
    "load_transpose2d": (lambda x: nl.load_transpose2d(nl.shared_constant(Y)), Y.T),
    "shared_identity_matrix": (lambda x: nl.shared_identity_matrix(4), np.eye(4)),
    "scalar_alu": (
        lambda x: of_scalar(lambda: nisa.scalar_alu(nisa.scalar_load(of_scalar(lambda: 7)), 4, op=nl.fmod)),
        [[3]],
    ),
    "registers": (lambda x: moved_through_registers(), [[7]]),
    "seeds": (lambda x: nl.subtract(seeded(nl.random_seed), seeded(nisa.set_rng_seed)), 0 * X),
    "regions": (in_regions, X),
    "grids": (through_grids, X[:, 4:12]),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", OTHERS)
def test_another_function_matches_numpy(name, trn3):
    body, expected = OTHERS[name]
    np.testing.assert_allclose(run(body, X), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["divide", "mod", "fmod", "power"])
def test_what_does_not_compile_is_refused(name):
    with pytest.raises(DeviceError, match="no instruction"):
        run(lambda x: getattr(nl, name)(x, 2.0), X)


def test_a_kernel_can_ask_about_its_chip_and_print(capsys):
    def body(x):
        assert (nisa.get_nc_version(), nisa.get_nc_sub_version()) == (nisa.nc_version.gen3, 0)
        assert [test(x.buffer) for test in (nl.is_sbuf, nl.is_on_chip, nl.is_psum, nl.is_hbm)] == [1, 1, 0, 0]
        assert nl.affine_range(3) == nl.sequential_range(3) == nl.static_range(3) == range(3)
        assert (nl.program_ndim(), nl.tile_size.sbuf_size_bytes) == (0, 28 * 2**20)
        nl.device_print("seen", nl.full((1, 1), 42, nl.int32))
        return x

    run(body, X)
    assert "42" in capsys.readouterr().out.partition("seen")[2]


def test_a_ring_reduces_and_tells_whose_data_it_holds():
    ring = ncc.ReplicaGroup([[2, 0, 1]])

    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        ncc.collective_permute_implicit_reduce([[x]], [[x]], [[out]], ring, nl.add)
        holder = of_scalar(lambda: ncc.collective_permute_implicit_current_processing_rank_id(1, ring))
        return out, stored(holder), stored(of_scalar(lambda: ncc.self_index_in_replica_group(ring)))

    found = nki.multi_rank_simulate(kernel, world_size=3, per_rank_inputs=[((X + r,), {}) for r in range(3)])
    for (out, holder, place), sender, index in zip(found, (2, 0, 1), (1, 2, 0), strict=True):
        np.testing.assert_allclose(out, 2 * (X + sender))
        assert (holder.item(), place.item()) == (sender, index)


def test_four_ranks_gather_runs_of_their_own_lengths():
    @nki.jit
    def kernel(x, metadata):
        out, group = nl.zeros((4, 4), x.dtype, nl.shared_hbm), ncc.ReplicaGroup([range(4)])
        ncc.all_gather_v_trigger(ncc.all_gather_v_prepare([x], [out], group, metadata))
        return out

    inputs = [((np.full(4, 9, np.int32), np.uint32([[r + 1] * 4, [0] * 4, [0] * 4])), {}) for r in range(4)]
    found = nki.multi_rank_simulate(kernel[2], world_size=4, per_rank_inputs=inputs)
    np.testing.assert_array_equal(found, [9 * np.tri(4)] * 4)
