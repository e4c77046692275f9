"""Made `kernel_2.txt`, from this folder. Do not overwrite it."""

from pathlib import Path

import nki.isa as nisa
import nki.language as nl
import nki.lnc
from localneuron.frontends.nki.recording import Argument
from localneuron.frontends.nki.toplevel import recording, versions
from localneuron.kernels import stored


def kernel(x, trips):
    core, out = nl.program_id(0), nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
    tile, own = nl.ndarray((4, 2, 8), x.dtype, address=(32, 64)), nl.ds(4 * core, 4)
    nisa.dma_copy(tile, x[own])

    def double(i):
        nisa.tensor_tensor(tile, tile, tile.reshape((4, 16)), nl.add)

    nl.fori_loop(0, nisa.scalar_load(nl.load(trips)), double)
    nki.lnc.sendrecv(tile, tile, 1 - core, 1 - core)
    nisa.dma_copy(out[own], tile)
    return out


arguments = [Argument(0, (8, 16), "f32"), Argument(1, (1, 1), "i32")]
launch = recording.Launch(kernel, tuple(arguments), {}, arguments, "trn2", versions.selected(), 2, True)
Path("kernel_2.txt").write_text(stored.encode(recording.record(launch).kernel))
