"""The narrow floats and MX, against a search of each type's values and the documented scale rule."""

import math

import ml_dtypes
import numpy as np
import pytest

from localneuron.targets import formats
from localneuron.targets.formats import MX_FORMATS, NARROW_FLOATS

E4M3FN, E5M2, FP4 = MX_FORMATS.values()


@pytest.mark.parametrize("element", NARROW_FLOATS.values(), ids=NARROW_FLOATS)
@pytest.mark.parametrize("source", [np.float32, np.float64])
def test_rounding_is_to_nearest_and_ties_to_even(element, source):
    ladder = np.arange(2 ** (element.bits - 1), dtype=np.uint8).view(element.dtype).astype(source)
    ladder = ladder[np.isfinite(ladder)]
    low, high = ladder[:-1], ladder[1:]
    ties = (low + high) / 2
    even = np.where(np.arange(len(ties)) % 2, high, low)
    for values, expected in (ties, even), (np.nextafter(ties, low), low), (np.nextafter(ties, high), high):
        np.testing.assert_array_equal(element.widen(element.round(values)), expected)
        np.testing.assert_array_equal(element.widen(element.round(-values)), -expected)


@pytest.mark.parametrize(
    ("name", "largest", "overflow"),
    [
        ("float8_e4m3", 240, math.inf),
        ("float8_e4m3fn", 448, math.nan),
        ("float8_e5m2", 57344, math.inf),
        ("float4_e2m1fn", 6, 6),
    ],
)
def test_overflow(name, largest, overflow):
    element = NARROW_FLOATS[name]
    np.testing.assert_array_equal(element.widen(element.round(1e6)), overflow)
    assert element.widen(element.round([1e6, -math.inf], saturate=True)).tolist() == [largest, -largest]


def test_packing_puts_the_first_value_lowest():
    values = np.array([[0.5, 1, -2, 6]], np.float32)
    assert FP4.pack(values).tolist() == [[0x7C21]]
    assert E4M3FN.pack(values).tolist() == [[0x4CC03830]]
    for element in MX_FORMATS.values():
        np.testing.assert_array_equal(element.widen(element.unpack(element.pack(values))), values)


@pytest.mark.parametrize(("element", "emax"), [(E4M3FN, 8), (E5M2, 15), (FP4, 2)])
@pytest.mark.parametrize("ocp", [False, True])
def test_a_tile_follows_the_documented_rule(element, emax, ocp):
    random = np.random.default_rng(0)
    tile = (random.normal(size=(32, 8)) * 2.0 ** random.integers(-20, 20, (32, 1))).astype(ml_dtypes.bfloat16)
    packed, scales = formats.quantize_mx_tile(tile, element, ocp=ocp)
    restored = formats.dequantize_mx_tile(packed, scales, element)
    for row, column in np.ndindex(4, 2):
        place = np.s_[8 * row : 8 * row + 8, 4 * column : 4 * column + 4]
        group = tile[place].astype(np.float64)
        exponent = math.floor(math.log2(abs(group).max())) - (emax if ocp else emax - 1)
        assert scales[row, column] == exponent + 127
        scaled = np.clip(group / 2.0**exponent, -element.largest, element.largest)
        expected = scaled.astype(element.dtype).astype(np.float64) * 2.0**exponent
        np.testing.assert_array_equal(restored[place], expected)


def test_groups_of_zeros_tiny_values_and_non_finite_ones():
    values = np.zeros((32, 4), np.float32)
    values[0] = 0, 2.0**-130, math.inf, math.nan
    elements, scales = formats.quantize_mx(values, E4M3FN, axis=0)
    assert scales[0, :2].tolist() == [0, 0]
    np.testing.assert_array_equal(formats.dequantize_mx(elements, scales, axis=0), values)
    assert np.isnan(formats.dequantize_mx(*formats.quantize_mx(values.T, FP4))[3]).all()


def test_scales_lie_in_the_first_four_partitions_of_each_quadrant():
    assert formats.scale_partitions(64).tolist() == [0, 1, 2, 3, 32, 33, 34, 35]
