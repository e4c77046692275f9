"""The limits of the device's compiler and engines, which the SDK's simulator does not enforce."""

import json
import re

import numpy as np
import pytest

import neuronxcc.nki.compiler as ncc
import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
import neuronxcc.nki.typing as nt
from localneuron.errors import DeviceWarning
from neuronxcc import nki
from neuronxcc.nki.kernels import attention
from nki_kernels.tiles import ANYWHERE, both_ways, close, normal, on_tiles, output, simulated
from support import command

X = normal(128, 8)


def on_core(function, *arrays, **options):
    return nki.jit(function, **ANYWHERE, **options)(*arrays)


def assert_only_simulated(kernel, *arguments, text):
    with pytest.raises(SyntaxError, match=re.escape(text)) as caught:
        on_core(kernel, *arguments)
    assert caught.value.source.file == __file__
    with pytest.warns(DeviceWarning, match=re.escape(text)):
        return simulated(kernel, *arguments)


def written(tile, rows):
    tile[rows] = nl.negative(tile[0 : len(tile[rows])])


def named_and_written(tile, rows):
    result = nl.negative(tile[0 : len(tile[rows])])
    tile[rows] = result


USES = {
    "read": lambda tile, rows: nl.exp(tile[rows]),
    "written": written,
    "named and written": named_and_written,
    "multiplied": lambda tile, rows: nisa.nc_matmul(tile[rows], tile[rows]),
    "reinterpreted": lambda tile, rows: nl.copy(tile.view(np.uint8)[rows]),
}


@pytest.mark.parametrize("name", USES)
def test_the_partition_at_which_an_operand_starts(name):
    def kernel(x, start, count):
        out, tile = output(x.shape), nl.load(x)
        USES[name](tile, slice(start, start + count))
        nl.store(out, tile)
        return out

    for start, count in [(0, 128), (64, 64), (96, 32), (32, 5)]:
        simulated(kernel, X, start, count)
    for start, count in [(1, 1), (32, 33), (16, 100)]:
        assert_only_simulated(
            kernel, X, start, count, text=f"of {count} partitions starting at partition {start}"
        )


def test_dma_may_start_at_any_partition():
    def kernel(x):
        out, tile = output((3, 8)), nl.ndarray(x.shape, x.dtype)
        tile[5:8] = nl.load(x[0:3])
        nisa.dma_copy(dst=tile[9:12], src=tile[5:8])
        nl.store(out, tile[9:12])
        return out

    close(both_ways(kernel, X), X[:3])


def test_an_operands_partitions_are_consecutive():
    def kernel(x, is_strided):
        out = output((64, 8))
        nl.store(out, nl.negative(nl.load(x)[::2] if is_strided else nl.load(x[::2])))
        return out

    close(on_core(kernel, X, False), -X[::2])
    with pytest.warns(DeviceWarning), pytest.raises(SyntaxError, match="accessed with a stride"):
        on_core(kernel, X, True)


def test_one_instructions_tiles_fit_sbuf_together():
    def kernel(x, kib):
        out, total = output((1, 8)), nl.zeros((1, kib * 256), np.float32)
        total[:, 0:8] += nl.load(x[0:1])
        nl.store(out, total[:, 0:8])
        return out

    close(assert_only_simulated(kernel, X, 96, text="[GCA035]"), X[:1])
    close(on_core(kernel, X, 95), X[:1])
    close(simulated(kernel, X, 96, platform_target="trn2"), X[:1])


def test_the_built_in_attention_takes_keys_that_sbuf_cannot_hold(capsys):
    q, k, v = (nt.tensor[shape, np.float32] for shape in ([1, 8, 1], [1, 8, 2**16], [1, 2**16, 8]))
    out = nt.tensor[[1, 1, 8], np.float32]
    nki.benchmark(attention.attention_isa_kernel)(q, k, v, 1.0, out)
    assert "Predicted" in capsys.readouterr().out


def placed(shape, at, dtype=np.float32):
    return nl.ndarray(shape, dtype, buffer=ncc.sbuf.mod_alloc(base_addr=at))


@pytest.mark.parametrize("runner", [simulated, on_core])
def test_overlapping_tiles_share_their_bytes(runner):
    def kernel(x, at):
        out, first, second = output(x.shape), placed(x.shape, 0), placed((40, 8), at, nl.bfloat16)
        first[...] = nl.load(x)
        second[...] = nl.load(x[0:40])
        nl.store(out, first)
        return out

    expected = X.copy()
    expected[:40, 6:] = X[:40, :4].astype(nl.bfloat16).view(np.float32)
    with pytest.warns(DeviceWarning, match="another tile has overwritten it"):
        np.testing.assert_equal(runner(kernel, X, 24), expected)
    np.testing.assert_equal(runner(kernel, X, 32), X)


def test_two_live_tiles_cannot_share_a_psum_bank():
    def kernel(x, banks):
        out, tile = output((2, 8, 8)), placed(x.shape, 0)
        place = ncc.psum.mod_alloc(base_bank=0, num_bank_tiles=(banks,))
        with pytest.warns(DeprecationWarning, match="Block dimension"):
            totals = nl.ndarray((2, nl.par_dim(8), 8), np.float32, buffer=place)
        tile[...] = nl.load(x)
        for i in nl.affine_range(2):
            totals[i] += nisa.nc_matmul(tile, tile)
        for i in nl.affine_range(2):
            nl.store(out[i], totals[i])
        return out

    assert_only_simulated(kernel, X, 1, text="[SCH713]")
    close(on_core(kernel, X, 2), np.stack([X.T @ X] * 2), 1e-4)


def test_an_activation_out_of_range_is_wrong_on_a_core():
    x = np.array([[1.0, 10.0]], np.float32)
    with pytest.warns(DeviceWarning, match="valid range"):
        inside, outside = on_tiles(nl.sin, x, runner=on_core)[0]
    assert inside == np.sin(x[0, 0]) and abs(outside - np.sin(10)) > 0.5
    with pytest.warns(DeviceWarning, match="valid range"):
        close(on_tiles(nl.sin, x, runner=simulated), np.sin(x))
    with pytest.warns(DeviceWarning, match="No output seems to depend"):
        close(on_tiles(lambda t: nl.where(t < 3, nl.sin(t), 0.0), x, runner=on_core), np.sin(x) * (x < 3))


def test_options_that_nobody_knows_warn():
    with pytest.warns(DeviceWarning, match="(?s)no option 'platform_targe'.*Did you mean platform_target="):
        on_tiles(nl.exp, X, runner=simulated, platform_targe="trn2")
    with pytest.warns(DeviceWarning, match="grid is 0"):
        close(on_tiles(nl.negative, X, grid=[0]), -X)


def test_one_check_finds_all_of_a_kernels_faults(tmp_path):
    (tmp_path / "job.py").write_text(
        "import numpy as np, neuronxcc.nki as nki, neuronxcc.nki.language as nl\n"
        "@nki.jit\n"
        "def kernel(x):\n"
        "    out, tile = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.load(x)\n"
        "    for i in nl.sequential_range(3, precise_schedule=True):\n"
        "        tile[...] = tile * [2, 3, 5][i]\n"
        "        tile[i : i + 1] = nl.exp(tile[0:1])\n"
        "    nl.store(x, tile)\n"
        "    nl.store(out, nl.sin(tile + 9, masks=None))\n"
        "    return out\n"
        "kernel(np.zeros((4, 4), np.float32))\n"
    )
    result = command("localneuron", "check", "--json", "out.json", "--", "python", "job.py", cwd=tmp_path)
    findings = json.loads((tmp_path / "out.json").read_text())["findings"]
    assert result.returncode == 1, result.stderr
    assert sorted((x["source"]["line"], x["severity"]) for x in findings) == [
        (5, "note"),
        (6, "error"),
        (7, "error"),
        (8, "error"),
        (9, "error"),
        (9, "warning"),
    ]
