"""Each change that AWS advises makes a kernel faster, and the reports say where its time goes."""

import json
import sys
from itertools import pairwise
from pathlib import Path

import pytest

import nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
from localneuron.frontends.nki.recording import Argument
from localneuron.frontends.nki.toplevel import dtypes, recording, versions
from localneuron.kernels.schedule import schedule
from localneuron.targets.chips import TARGETS
from nki_toplevel.bodies import into
from nki_toplevel.test_entry_points import run_script

F32, BF16, P = nl.float32, nl.bfloat16, 128


def timeline(kernel, *args, target="trn2", cores=1):
    """Time a kernel, whose first argument is a matrix of bf16."""
    x = Argument(0, (1024, 2048), dtypes.FORMATS[BF16])
    launch = recording.Launch(kernel, (x, *args), {}, [x], target, versions.selected(), cores, cores > 1)
    return schedule(recording.record(launch).kernel, TARGETS[target], cores)


def tiles(x, width=2048, height=P):
    return [x[r : r + height, c : c + width] for r in range(0, 1024, height) for c in range(0, 2048, width)]


def matmul(x, version):
    """`x[:, :1024].T @ x`: with loads in the innermost loop, with the left ones hoisted, and all hoisted."""
    kept = [nl.load(rows) for rows in tiles(x)] if version == 2 else None
    for m in range(0, 1024, P):
        lefts = [nl.load(rows[:, m : m + P]) for rows in tiles(x)] if version == 1 else None
        for n in range(0, 2048, 512):
            total = nl.ndarray((P, 512), F32, nl.psum)
            for k, rows in enumerate(tiles(x)):
                left = kept[k][:, m : m + P] if kept else lefts[k] if lefts else nl.load(rows[:, m : m + P])
                nisa.nc_matmul(
                    total, left, kept[k][:, n : n + 512] if kept else nl.load(rows[:, n : n + 512])
                )
            nl.copy(total)


def copied(x, width, height=P):
    for part in tiles(x, width, height):
        nl.store(part, nl.load(part))


def exponentials(x, version):
    """Through HBM between the steps, in three instructions, and in one."""
    for part in tiles(x):
        tile = nl.load(part)
        for _ in range(8):
            if version == 2:
                nisa.activation(tile, nl.exp, tile, 1.0, 0.5)
                continue
            nisa.activation(tile, nl.copy, tile, scale=0.5)
            if not version:
                nl.store(part, tile)
                tile = nl.load(part)
            nisa.activation(tile, nl.copy, tile, 1.0)
            nisa.activation(tile, nl.exp, tile)


def buffered(x, count):
    buffers = [nl.ndarray((P, 2048), BF16, address=(0, 4096 * i)) for i in range(count)]
    for i, part in enumerate(tiles(x)):
        nisa.dma_copy(tile := buffers[i % count], part)
        nisa.activation(tile, nl.exp, tile)
        nisa.dma_copy(part, tile)


def doubled(x, width, height=P, dtype=BF16):
    tile = nl.zeros((P, 4096), dtype)
    for r in range(0, P, height):
        for c in range(0, 4096, width):
            nisa.tensor_scalar(part := tile[r : r + height, c : c + width], part, nl.multiply, 2.0)


def products(x, dtype, stationary=P, moving=512):
    """Contract 16,384 rows."""
    is_mx, total = dtype == nl.float8_e4m3fn_x4, nl.ndarray((stationary, moving), F32, nl.psum)
    left, right = (nl.zeros((P, columns), dtype) for columns in (stationary, moving))
    scales = [nl.zeros(tile.shape, nl.uint8) for tile in (left, right)] if is_mx else []
    for _ in range(32 if is_mx else 128):
        (nisa.nc_matmul_mx if is_mx else nisa.nc_matmul)(total, left, right, *scales)


def interleaved(x, on_chip):
    rows = x[:512].reshape((4, P, 2048))
    if on_chip:
        nl.copy(nl.load(rows.permute((1, 0, 2))).permute((0, 2, 1)))
    else:
        nl.load(rows.permute((1, 2, 0)))


def generated(x, modes):
    for i, part in enumerate(tiles(x, P)):
        into(nisa.dma_copy, part.shape, BF16, part, **modes[i % len(modes)])


def shared(x):
    for part in tiles(x)[nl.program_id(0) :: nl.num_programs()]:
        nl.store(part, nl.exp(nl.load(part)))


HARDWARE = {"dge_mode": nisa.dge_mode.hwdge}
SERIES = {
    "loads are hoisted": (matmul, [0], [1], [2]),
    "transfers grow": (copied, [64], [256], [2048]),
    "transfers use all partitions": (copied, [2048, 8], [2048, P]),
    "steps are fused": (exponentials, [0], [1], [2]),
    "loads overlap computing": (buffered, [1], [2], [4]),
    "tiles widen": (doubled, [16], [256], [4096]),
    "instructions use all partitions": (doubled, [4096, 32], [4096, 64], [4096, P]),
    "the vector engine gets 16 bits": (doubled, [4096, P, F32], [4096, P, BF16]),
    "a matmul's type narrows": (products, [F32], [BF16], [nl.float8_e4m3fn_x4]),
    "the short operand moves": (products, [BF16, 1, P], [BF16, P, 1]),
    "MX's layout is made on chip": (interleaved, [False], [True]),
    "descriptors have more generators": (
        generated,
        [[HARDWARE]],
        [[HARDWARE, HARDWARE | {"engine": nisa.engine.scalar}]],
        [[{"dge_mode": nisa.dge_mode.none}]],
    ),
}


@pytest.mark.parametrize("change", SERIES)
def test_each_version_is_faster_than_the_last(change):
    kernel, *versions = SERIES[change]
    seconds = [timeline(kernel, *args, target="trn3").seconds for args in versions]
    assert all(later < 0.95 * earlier for earlier, later in pairwise(seconds)), seconds


def test_the_bottleneck_moves_from_dma_to_the_tensor_engine():
    first, last = timeline(matmul, 0), timeline(matmul, 2)
    assert (first.bottleneck, last.bottleneck) == ("dma", "tensor") and "number of transfers" in first.advice
    assert last.busy["tensor"] == pytest.approx(2 * 1024 * 1024 * 2048 / TARGETS["trn2"].engines.flops)


def test_two_cores_that_share_a_tensor_do_not_wait_for_each_other():
    assert 0.45 < timeline(shared, cores=2).seconds / timeline(shared).seconds < 0.7


def test_a_core_waits_at_a_barrier_for_the_others_stores():
    def kernel(x, meets):
        if nl.program_id(0) == 0:
            copied(x, 2048)
        if meets:
            nki.lnc.core_barrier(x, (0, 1))
        if nl.program_id(0) == 1:
            copied(x, 2048)

    assert timeline(kernel, True, cores=2).seconds > 2 * timeline(kernel, False, cores=2).seconds


def test_exchanges_and_collectives_take_longer_with_their_bytes_and_ranks():
    def exchange(x, width):
        other, tile = 1 - nl.program_id(0), nl.zeros((P, width), F32)
        nki.lnc.sendrecv(tile, tile, other, other)

    def reduce(x, rows, ranks):
        ncc.all_reduce([x[:rows]], [x[:rows]], ncc.ReplicaGroup([range(ranks)]), nl.add)

    assert 2e-6 < timeline(exchange, 8, cores=2).seconds < timeline(exchange, 4096, cores=2).seconds / 2
    small, large, wide = (timeline(reduce, *sizes) for sizes in ((1, 2), (1024, 2), (1024, 64)))
    assert 5e-6 < small.seconds < large.seconds < wide.seconds and wide.bottleneck == "collectives"


def test_check_shows_each_kernels_lines_and_spills(tmp_path):
    text = """
        @nki.jit
        def crowded(x):
            for tile in [nl.exp(nl.load(x)) for _ in range(8)]:
                nl.store(x, tile)

        nki.simulate(crowded)(np.zeros((128, 8192), np.float32))
        double(double(np.ones((128, 512), np.float32)))
    """
    check = (
        str(Path(sys.executable).with_name("localneuron")),
        "check",
        "--json=r.json",
        "--html=r.html",
        "--",
    )
    _, output = run_script(tmp_path, text, *check, LOCALNEURON_NKI_STRICT="0")
    crowded, double = json.loads((tmp_path / "r.json").read_text())["kernels"]
    assert (double["name"], double["calls"], double["spilled_bytes"]) == ("double", 2, 0), output
    assert double["hbm_bytes"] == 2 * 128 * 512 * 4
    assert crowded["spilled_bytes"] and crowded["spilled_at"]["line"] == 12
    scalar = crowded["engines"]["scalar"]
    [line] = scalar["lines"]
    assert line["instructions"] == 8 and "nl.exp" in line["source"]["code"]
    assert sum(line["timeline"]) / len(line["timeline"]) == pytest.approx(scalar["utilization"], abs=0.01)
    for shown in (output, (tmp_path / "r.html").read_text()):
        assert "bound by dma" in shown and "spilled, most at script.py:12" in shown and "nl.exp(" in shown


def test_check_fails_a_kernel_in_a_graph_on_a_chip_that_the_release_has_ended(tmp_path):
    check = str(Path(sys.executable).with_name("localneuron")), "check", "--release=2.30", "--"
    text = "import jax\nprint(double(jax.numpy.ones((4, 4))))"
    status, output = run_script(tmp_path, text, *check)
    assert status and "does not support" in output and "trn1" in output, output
