"""Helpers for tests whose kernel is a few instructions on tiles."""

import numpy as np

import nki
import nki.language as nl


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def stored(tile):
    tile = nl.copy(tile) if tile.buffer is nl.psum else tile
    nl.store(out := nl.ndarray(tile.shape, tile.dtype, nl.shared_hbm), tile)
    return out


def run(body, *arrays):
    """Load the arrays, and return the tile that `body` makes of them."""
    return nki.simulate(lambda *tensors: stored(body(*map(nl.load, tensors))))(*arrays)


def into(instruction, shape, dtype, *args, buffer=nl.sbuf, **options):
    """Return a new tile, after `instruction` has written it."""
    instruction(dst := nl.ndarray(shape, dtype, buffer), *args, **options)
    return dst
