"""Each error and warning has a kernel that meets it, and a twin that differs only in `wrong` and passes."""

import functools
import inspect
import operator
import re
import traceback

import numpy as np
import pytest

import neuronxcc.nki.compiler as ncc
import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
import neuronxcc.nki.typing as nt
from localneuron.errors import DeviceError, DeviceWarning
from neuronxcc import nki
from nki_kernels.tiles import ANYWHERE, normal

X = np.abs(normal(128, 256)) + 0.1
ERRORS, WARNINGS = {}, {}


def refused(text, kind=SyntaxError):
    return lambda body: ERRORS.setdefault(body.__name__, (body, text, kind))[0]


def warned(text):
    return lambda body: WARNINGS.setdefault(body.__name__, (body, text))[0]


def tile(*shape, dtype=np.float32, buffer=nl.sbuf):
    return nl.ones(shape, dtype, buffer=buffer)


def placed(*shape, at=0, **options):
    return nl.ndarray(shape, np.float32, buffer=ncc.sbuf.mod_alloc(base_addr=at, **options))


def run(body, wrong, grid=1):
    def kernel(x):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        if nl.program_id(0) == 0:
            nl.store(out, 0)
        nki.jit(body)(x, out, wrong)
        return out

    return nki.simulate_kernel(nki.jit(kernel)[grid], X)


def assert_points_into(body, message):
    lines, first = inspect.getsourcelines(body)
    line = int(re.search(rf"at: +{re.escape(__file__)}:(\d+)", message)[1])
    assert first <= line < first + len(lines)


@refused("indexing tensor `t` with 1d arange is not supported")
def one_dimensional_arange(x, out, wrong):
    t = nl.zeros((8, 1), np.float32)
    nl.exp(t[nl.arange(8) if wrong else nl.arange(8)[:, None], 0])


@refused("Bias parameter of activation or activation_reduce must be a vector of type float32")
def bias_type(x, out, wrong):
    nisa.activation(nl.exp, tile(8, 4), bias=tile(8, 1, dtype=np.int8 if wrong else nl.bfloat16))


@refused("dynamic control-flow depending on tensor value is not supported", TypeError)
def trips_counted_by_a_tile(x, out, wrong):
    nl.affine_range(tile(1, 1, dtype=np.int32) if wrong else 1)


@refused("Unsupported NumPy call on a kernel's tensor: sort")
def numpy_function(x, out, wrong):
    (np.sort if wrong else np.max)(tile(8, 4), axis=1)


@refused("Unsupported NumPy call on a kernel's tensor: exp with out=")
def numpy_keyword(x, out, wrong):
    np.exp(tile(8, 4), out=tile(8, 4) if wrong else None)


@refused("Cannot convert 'float32 t[8, 4]' to a NumPy array")
def numpy_array(x, out, wrong):
    t = nl.ones((8, 4), np.float32)
    (np.asarray if wrong else np.shape)(t)


@refused("Expected a compile-time number, but got 'Tensor' instead")
def filled_with_a_tile(x, out, wrong):
    nl.full((8, 4), tile(8, 1) if wrong else np.array(2.0), np.float32)


@refused("can only have a single ellipsis")
def two_ellipses(x, out, wrong):
    nl.load(x[..., ... if wrong else 0])


@refused("Cannot reshape 'float32 t[2, 8, 4]' into shape [16, 4]")
def blocks_become_partitions(x, out, wrong):
    t = nl.ones((2, nl.par_dim(8), 4), np.float32)
    t.reshape((16, 4) if wrong else (2, 8, 2, 2))


@refused("must be a scalar or vector of type float32")
def scale_type(x, out, wrong):
    nisa.activation(nl.exp, tile(8, 4), scale=tile(8, 1, dtype=np.float16 if wrong else np.float32))


@refused("must be either a scalar value or a 1D vector spanning the partition dimension")
def scale_shape(x, out, wrong):
    nisa.activation(nl.exp, tile(8, 8), scale=tile(1, 8) if wrong else tile(8, 1))


@refused("Cannot evaluate truth value of a multi-element tensor", ValueError)
def truth_of_a_tile(x, out, wrong):
    nl.copy(not (tile(8, 4) > 0) if wrong else ~(tile(8, 4) > 0))


@refused("shape of `t[8, 4]` does not match the expected shape of [8, 5]")
def annotation(x, out, wrong):
    t: nt.tensor[8, 4 + wrong] = nl.zeros((8, 4), np.float32)
    nl.copy(t)


@refused("Bias tensor of an activation op must be specified in allocated NKI kernels")
def bias_when_allocated(x, out, wrong):
    t = placed(8, 4)
    t[...] = 0
    t[...] = nl.exp(t) if wrong else nisa.activation(nl.exp, t, bias=t[:, 0])


@refused("'index' tensor does not support item assignment", TypeError)
def assignment_to_an_index(x, out, wrong):
    index = nl.mgrid[0:1, 0:8].x
    (index if wrong else nisa.iota(index, np.uint32))[0, 5] = 3


@refused("Cannot update immutable parameter `x`")
def immutable_parameter(x, out, wrong):
    nl.store(x if wrong else out, nl.load(x))


@refused("Control-flow depending on `nl.arange` or `nl.mgrid` is not supported")
def branch_on_an_index(x, out, wrong):
    later = nl.arange(4)[None, :] > 1
    if not wrong or later:
        nl.exp(tile(8, 4), mask=later)


@refused("Copying indirect memory references is not natively supported")
def dynamic_copy(x, out, wrong):
    picked = tile(8, 4)[nl.arange(8)[:, None], tile(1, 1, dtype=np.int32)]
    tile(8, 1)[...] = picked if wrong else nisa.tensor_copy_dynamic_src(picked)


@refused("dynamic control-flow depending on tensor value is not supported")
def branch_on_data(x, out, wrong):
    flag = nl.load(x[0, 0])
    if flag if wrong else flag is not None:
        nl.store(out, 1)


@refused("parameter 'x[8, 4, 2]' of 'transpose' exceed max supported number of dimensions of 2")
def too_many_dimensions(x, out, wrong):
    nl.transpose(tile(8, 4, 2) if wrong else tile(8, 8))


@refused("Failed to infer tile from tensor 't'")
def block_dimension_left(x, out, wrong):
    t = nl.zeros((2, nl.par_dim(8), 4), np.float32)
    nl.add(t if wrong else t[1], 3)


@refused("Creating HBM tensor with init value is not supported")
def initial_value_in_hbm(x, out, wrong):
    (nl.zeros if wrong else nl.ndarray)((8, 4), np.float32, buffer=nl.hbm)


@refused("only supports the indirect indexing to be on the partition or block dimension")
def indirect_free_dimension(x, out, wrong):
    indices, row = tile(8, 1, dtype=np.int32), nl.arange(8)[:, None]
    nl.load(x[row, indices] if wrong else x[indices, nl.arange(4)[None, :]])


@refused("Local variable 't' is referenced outside of its parent scope")
def used_after_its_loop(x, out, wrong):
    for _ in nl.static_range(2):
        t = nl.load(x)
    for _ in range(2 * wrong):
        t = nl.load(x)
    nl.store(out, t)


@refused("Local variable 't' is referenced outside of its parent scope")
def used_after_its_branch(x, out, wrong):
    for i in nl.sequential_range(2):
        if i < 5 if wrong else x.shape[0] > 5:
            t = nl.load(x)
        nl.store(out, t)


@refused("Calling kernel with spmd grid (tile[4,4]) inside another kernel is not supported")
def nested_grid(x, out, wrong):
    (nki.trace(tile)[4, 4] if wrong else nki.trace(tile))(8, 4)


@refused("number of partitions 129 exceed architecture limitation of 128")
def too_many_partitions(x, out, wrong):
    nl.zeros((128 + wrong, 4), np.float32)


@refused("Size of partition dimension 256 exceeds architecture limitation of 128")
def too_many_rows_loaded(x, out, wrong):
    nl.load(x.reshape((256, 128)) if wrong else x)


@refused("mismatch in parameters (data1[8, 4], data2[1, 4]) of 'tensor_tensor'")
def partitions_differ(x, out, wrong):
    nisa.tensor_tensor(tile(8, 4), tile(1, 4) if wrong else tile(1, 4).broadcast_to((8, 4)), nl.add)


@refused("shared_hbm buffer can only be created top level kernel scope")
def shared_tensor_in_a_helper(x, out, wrong):
    nl.ndarray((8, 4), np.float32, buffer=nl.shared_hbm if wrong else nl.private_hbm)


@refused("size of dimension 1 in 'x[8, 129]' of 'transpose' exceed architecture limitation of 128")
def transpose_too_wide(x, out, wrong):
    nl.transpose(tile(8, 128 + wrong))


@refused("size of dimension 1 in 'moving[8, 513]' of 'nc_matmul' exceed architecture limitation of 512")
def matmul_too_wide(x, out, wrong):
    nisa.nc_matmul(tile(8, 128), tile(8, 512 + wrong))


@refused("shape [8, 1] of parameter 'a' is smaller than other parameter shapes b[8, 4]")
def destination_too_small(x, out, wrong):
    small, large = tile(8, 1), tile(8, 4)
    (small if wrong else large)[...] = large if wrong else small


@refused("tensor `out` on dimension 1: index range [0, 299] exceed dimension size of 256")
def out_of_bounds(x, out, wrong):
    grid = nl.mgrid[0:128, 0:100]
    for i in nl.affine_range(3):
        nl.store(out[grid.p, i * 100 + grid.x], 1, mask=None if wrong else i * 100 + grid.x < 256)


@refused("Creating SBUF/PSUM tensor with init value is not supported in allocated NKI kernels")
def initial_value_when_allocated(x, out, wrong):
    (nl.zeros if wrong else nl.ndarray)((8, 4), np.float32, buffer=ncc.sbuf.mod_alloc(base_addr=0))


@refused("calling nc_transpose() with TensorEngine is not allowed in allocated kernels")
def transpose_when_allocated(x, out, wrong):
    t = placed(8, 8)
    t[...] = nisa.nc_transpose(t, engine=nisa.unknown_engine if wrong else nisa.vector_engine)


@refused("Unexpected output dependencies, missing indices in the dst access: j")
def trips_write_one_place(x, out, wrong):
    total = tile(8, 2)
    for i in nl.affine_range(2):
        for j in (nl.affine_range if wrong else nl.sequential_range)(2):
            total[:, i] = nl.add(tile(8, 1), j)


@refused("Expected operand 'src' of 'load' to be in address space 'hbm', but got a tile in 'sbuf' instead")
def load_from_sbuf(x, out, wrong):
    nl.load(tile(8, 4) if wrong else x)


@refused("Expected operand 'x' of 'exp' to be in address space 'psum|sbuf', but got a tile in 'hbm' instead")
def compute_in_hbm(x, out, wrong):
    nl.exp(x if wrong else nl.load(x))


@refused("Expected operand 'moving' of 'nc_matmul' to be in address space 'sbuf'")
def matmul_from_psum(x, out, wrong):
    nisa.nc_matmul(tile(8, 4), tile(8, 4, buffer=nl.psum if wrong else nl.sbuf))


@refused("Mixing basic tensor indexing and advanced tensor indexing is not supported")
def mixed_subscripts(x, out, wrong):
    nl.load(x[nl.arange(8)[:, None], slice(4) if wrong else nl.arange(4)[None, :]])


@refused("Insufficient rank")
def one_dimensional_tile(x, out, wrong):
    nl.zeros((8,) if wrong else (8, 1), np.float32)


@refused("only free dimensions can be reduced")
def reduction_across_partitions(x, out, wrong):
    nl.sum(tile(8, 4), axis=1 - wrong)


@refused("[GCA046]")
def tile_larger_than_sbuf(x, out, wrong):
    nl.load(x.reshape((1, -1))[:, nl.ds(0, 1)].broadcast_to((1, 48 * 1024 + wrong)))


@refused("only supported on NeuronCore-v3")
def newer_hardware(x, out, wrong):
    nisa.dma_copy(dst=out, src=x, dge_mode=nisa.dge_mode.hwdge if wrong else nisa.dge_mode.swdge)


@refused("expects integer data types")
def bits_of_floats(x, out, wrong):
    nisa.tensor_scalar(tile(8, 4, dtype=np.float32 if wrong else np.int32), np.bitwise_and, 1)


@refused("cannot be multiple masks combined")
def two_predicates(x, out, wrong):
    row, column = nl.mgrid[0:8, 0:4]
    nisa.affine_select((row > column) & (column > 0) if wrong else row > column, tile(8, 4), 0.0)


@refused("Mixing automatic allocation and direct allocation")
def mixed_allocation(x, out, wrong):
    t = placed(128, 256)
    t[...] = nl.load(x) * 2 if wrong else nl.load(x)


@refused("start_partition of a tile of 40 partitions must be one of [0, 64]")
def misplaced_tile(x, out, wrong):
    nl.ndarray((40, 4), np.float32, buffer=ncc.sbuf.alloc(lambda **_: (32 if wrong else 64, 0)))


@refused("cannot span banks")
def tile_larger_than_a_bank(x, out, wrong):
    nl.ndarray((8, 512 + wrong), np.float32, buffer=ncc.psum.mod_alloc(base_bank=0))


@refused("Non IO HBM tensor is not supported in allocated NKI kernel: scratch")
def scratch_when_allocated(x, out, wrong):
    scratch = nl.ndarray((8, 4), np.float32, buffer=nl.hbm)
    nl.store(scratch, placed(8, 4) if wrong else 0)


@refused("Partition dimension broadcasting is not supported on operator overloads")
def row_repeated_by_an_operator(x, out, wrong):
    (operator.add if wrong else nl.add)(tile(8, 4), tile(1, 4))


@refused("Partition dimension broadcasting is not supported on operator overloads")
def row_repeated_in_place(x, out, wrong):
    t = tile(8, 4)
    t *= tile(1, 4) if wrong else tile(8, 1)


@refused("only supports indirect dynamic indexing")
def atomic_without_indices(x, out, wrong):
    rows = nl.arange(8)[:, None]
    nl.atomic_rmw(
        out[rows if wrong else nisa.iota(rows, np.int32), nl.arange(4)[None, :]], tile(8, 4), np.add
    )


@refused("negate of 'tensor_reduce' can only be used with arithmetic operators")
def negated_bits(x, out, wrong):
    nisa.tensor_reduce(np.bitwise_or, tile(8, 4, dtype=np.int32), 1, negate=wrong)


@refused("expects integer data types")
def bits_written_as_floats(x, out, wrong):
    bits = tile(8, 4, dtype=np.int32)
    nisa.tensor_tensor(bits, bits, np.bitwise_and, dtype=np.float32 if wrong else np.uint32)


@refused("Expected operand 'data1' of 'tensor_tensor' to be in address space 'sbuf'")
def power_from_psum(x, out, wrong):
    nisa.tensor_tensor(tile(8, 4, buffer=nl.psum), tile(8, 4), np.power if wrong else np.add)


@refused("Unsupported engine 'gpsimd' for 'tensor_tensor'")
def maximum_on_gpsimd(x, out, wrong):
    nisa.tensor_tensor(tile(8, 4), tile(8, 4), np.maximum if wrong else np.add, engine=nisa.gpsimd_engine)


@refused("Unsupported engine 'scalar' for 'tensor_scalar'")
def product_on_the_scalar_engine_of_trn1(x, out, wrong):
    nisa.tensor_scalar(
        tile(8, 4), np.multiply, 2.0, engine=nisa.scalar_engine if wrong else nisa.vector_engine
    )


@refused("needs a predicate of type uint8, uint16 or uint32")
def signed_predicate(x, out, wrong):
    predicate = tile(8, 4, dtype=np.int8 if wrong else np.uint8)
    nisa.tensor_copy_predicated(src=tile(8, 4), dst=tile(8, 4), predicate=predicate)


@refused("Expected operand 'predicate' of 'tensor_copy_predicated' to be in address space 'sbuf'")
def predicate_and_source_in_psum(x, out, wrong):
    predicate = tile(8, 4, dtype=np.uint32, buffer=nl.psum if wrong else nl.sbuf)
    nisa.tensor_copy_predicated(src=tile(8, 4, buffer=nl.psum), dst=tile(8, 4), predicate=predicate)


@refused("Expected operand 'src' of 'dma_copy' to be in address space 'sbuf'")
def dma_from_psum(x, out, wrong):
    nisa.dma_copy(dst=out[0:8, 0:4], src=tile(8, 4, buffer=nl.psum if wrong else nl.sbuf))


@refused("indices must be uint32")
def signed_gather(x, out, wrong):
    nl.gather_flattened(tile(8, 4), tile(8, 2, dtype=np.int32 if wrong else np.uint32))


@refused("dtype must be uint16 or uint32")
def signed_positions(x, out, wrong):
    nisa.nc_find_index8(data=tile(8, 8), vals=tile(8, 8), dtype=np.int32 if wrong else np.uint16)


@refused("parameter 'vals[8, 2, 2, 2]' of 'nc_find_index8' exceed max supported number of dimensions of 3")
def searched_values_of_four_dimensions(x, out, wrong):
    nisa.nc_find_index8(data=tile(8, 8), vals=tile(8, 2, 2, 2) if wrong else tile(8, 2, 4))


@refused("Parameter 'prob' of 'dropout' must have a float type")
def integer_probability(x, out, wrong):
    nisa.dropout(tile(8, 4), tile(8, 1, dtype=np.int32 if wrong else np.float16))


@refused("activation() takes 2 positional arguments but 3 were given", TypeError)
def bias_by_position(x, out, wrong):
    nisa.activation(nl.exp, tile(8, 4), tile(8, 1)) if wrong else nisa.activation(nl.exp, tile(8, 4))


@refused("dma_copy() got an unexpected keyword argument 'dtype'", TypeError)
def keyword_of_a_closed_signature(x, out, wrong):
    nisa.dma_copy(dst=out, src=x, **{"dtype" if wrong else "mask": None})


@refused("missing a required argument: 'block'", TypeError)
def allocator_with_other_names(x, out, wrong):
    by_keyword = functools.partial(lambda stride, idx, pdim_size, fdim_size: (0, stride), stride=64)
    place = (lambda block, rows, nbytes: (0, 0)) if wrong else by_keyword
    nl.ndarray((8, 4), np.float32, buffer=ncc.sbuf.alloc(place))


@pytest.mark.parametrize("name", ERRORS)
def test_errors(name):
    body, text, kind = ERRORS[name]
    with pytest.raises(kind, match=re.escape(text)) as caught:
        run(body, True)
    assert isinstance(caught.value, DeviceError) and text in "".join(traceback.format_exception(caught.value))
    assert_points_into(body, str(caught.value))
    run(body, False)


def test_a_fill_may_be_larger_than_sbuf():
    def fill(x, out, wrong):
        t = nl.ndarray((2, 128, 512), np.float32)
        for i in nl.affine_range(2):
            t[0 if wrong else i] = 0

    with pytest.raises(SyntaxError, match="Unexpected output dependencies"):
        run(fill, True)
    with pytest.warns(DeviceWarning, match="do not fit in SBUF|starting at partition 1") as caught:
        run(fill, False)
    assert len(caught) == 2


@warned("Undefined data reaches output 0")
def masked_out_elements_are_summed(x, out, wrong):
    inside = nl.arange(256)[None, :] < 200
    nl.store(out, nl.sum(nl.load(x, mask=inside), 1, mask=None if wrong else inside))


@warned("Undefined data reaches output 0")
def accumulator_is_not_initialized(x, out, wrong):
    total = (nl.ndarray if wrong else nl.zeros)(x.shape, np.float32)
    total += nl.load(x)
    nl.store(out, total)


@warned("A dependency is carried across the trips of an affine_range")
def carried_dependency(x, out, wrong):
    t = tile(8, 4)
    for i in (nl.affine_range if wrong else nl.sequential_range)(3):
        t[:, i + 1] = t[:, i] * 2


@warned("Trips of an affine_range write to the same place")
def trips_store_to_one_place(x, out, wrong):
    for i in nl.affine_range(4):
        nl.store(out[:, i // 2 if wrong else i], tile(128, 1))


@warned("Instances of an SPMD grid write to the same place")
def instances_overlap(x, out, wrong):
    if (nl.program_id(0) == 0) | wrong:
        nl.store(out[:, nl.ds(nl.program_id(0), 8)], 1)


@warned("The input of sin is outside the scalar engine's valid range")
def activation_out_of_range(x, out, wrong):
    nisa.activation(np.sin, tile(8, 4), scale=4.0 if wrong else 3.0)


@warned("A directly allocated tile is read after another tile has overwritten it")
def clobbered_allocation(x, out, wrong):
    t = placed(3, nl.par_dim(128), 8, num_free_tiles=(2 if wrong else 3,))
    for i in nl.affine_range(3):
        t[i] = nl.load(x[:, nl.ds(8 * i, 8)])
    for i in nl.affine_range(3):
        t[i] *= 2


@warned("live tiles do not fit in SBUF")
def sbuf_overflows(x, out, wrong):
    tiles = [nisa.memset((1, 16 * 1024), 1, np.float32) for _ in range(3 + wrong)]
    for each in tiles:
        nl.max(each[:, 0:1], 1, dtype=np.uint8, mask=wrong)


@warned("live tiles do not fit in PSUM")
def psum_overflows(x, out, wrong):
    products = [nisa.nc_matmul(tile(8, 4), tile(8, 512)) for _ in range(8 + wrong)]
    for each in products:
        nl.copy(each)


@warned("shadowing local tensor 't' with a new object, use 't[...]'")
def rebinding_in_a_loop(x, out, wrong):
    t = tile(8, 4)
    for _ in range(2):
        if wrong:
            t = t + 1
        else:
            t[...] = t + 1


@warned("A tile's partitions are accessed with a stride, or along a free axis")
def transposing_by_subscript(x, out, wrong):
    row, column = nl.mgrid[0:8, 0:8]
    nl.copy(tile(8, 8)[(column, row) if wrong else (row, 7 - column)])


@warned("A loop of a kernel is left early")
def breaking_out(x, out, wrong):
    for i in (nl.affine_range if wrong else nl.static_range)(4):
        if i == 1:
            break


@warned("Masks are joined with `and`")
def masks_joined_with_and(x, out, wrong):
    row, column = nl.mgrid[0:8, 0:4]
    if wrong:
        nl.exp(tile(8, 4), mask=row < 4 and column < 2)


@warned("An infinity or a NaN is transposed on the tensor engine")
def transposed_infinity(x, out, wrong):
    nisa.nc_transpose(nl.full((64, 64), -np.inf if wrong else -1e30, np.float32))


@warned("'sum' has no parameter 'keepdim', which is ignored")
def misspelt_keyword(x, out, wrong):
    nl.sum(tile(8, 4), 1, name="total", **{"keepdim" if wrong else "keepdims": True})


@warned("An expression of a loop index is not affine")
def product_of_indices(x, out, wrong):
    for i in nl.sequential_range(2):
        for j in nl.sequential_range(2):
            nl.load(x[:, i * j if wrong else (i - i + 3) * j])


@warned("Comparisons of loop indices are joined with `and`")
def predicates_joined_with_and(x, out, wrong):
    for i in nl.affine_range(2):
        if (i > 0 and i < 2) if wrong else (i > 0) & (i < 2):
            nl.load(x)


@warned("A loop of a kernel is passed to enumerate or zip")
def counted_trips(x, out, wrong):
    for count, i in enumerate((nl.affine_range if wrong else nl.static_range)(0, 8, 4)):
        nl.store(out[:, count], nl.load(x[:, i]))


@warned("shadowing local tensor")
def tile_of_an_earlier_trip(x, out, wrong):
    tiles = [tile(8, 4)]
    for _ in (nl.sequential_range if wrong else nl.static_range)(2):
        tiles.append(nl.exp(tiles[-1]))


@warned("A mask is made with !=")
def unequal_mask(x, out, wrong):
    column = nl.arange(4)[None, :]
    nl.exp(tile(8, 4), mask=column != 2 if wrong else column == 2)


@warned("A mask makes an operand start at partition 2")
def mask_removes_the_first_partitions(x, out, wrong):
    nl.exp(tile(64, 4), mask=nl.arange(64)[:, None] >= (2 if wrong else 32))


@warned("a PSUM tile of 513 elements")
def psum_tile_wider_than_a_bank(x, out, wrong):
    nl.copy(tile(8, 512 + wrong, buffer=nl.psum))


@warned("65537 elements in each partition")
def operand_longer_than_an_instruction(x, out, wrong):
    nl.max(tile(1, 2**16 + wrong, dtype=np.uint8), 1)


@warned("a stride of 32768 elements")
def stride_longer_than_an_instructions(x, out, wrong):
    nl.copy(tile(1, 40_000, dtype=np.uint8)[:, :: 32767 + wrong])


@warned("are not the tile's last, consecutive ones")
def reduction_of_a_middle_axis(x, out, wrong):
    nisa.tensor_reduce(np.add, tile(8, 2, 3, 4), [1, 3] if wrong else [2, 3])


@warned("Both operands of 'nc_matmul' are integers")
def integer_product(x, out, wrong):
    nisa.nc_matmul(tile(8, 4, dtype=np.uint8), tile(8, 4, dtype=np.int32 if wrong else nl.bfloat16))


@warned("The bias of an activation is a number")
def number_as_bias(x, out, wrong):
    nisa.activation(nl.exp, tile(8, 4), bias=1.0 if wrong else tile(8, 1))


@warned("A transposing load has indirect indices")
def indirect_transposing_load(x, out, wrong):
    (nl.load_transpose2d if wrong else nl.load)(x[tile(8, 1, dtype=np.int32), nl.arange(4)[None, :]])


@warned("Undefined data reaches output 0")
def gather_out_of_range(x, out, wrong):
    nl.store(out[0:8, 0:2], nl.gather_flattened(tile(8, 4), nl.full((8, 2), 3 + wrong, np.uint32)))


@warned("Undefined data reaches output 0")
def value_that_is_not_found(x, out, wrong):
    nl.store(out[0:8, 0:8], nisa.nc_find_index8(data=tile(8, 8), vals=nl.full((8, 8), 1 + wrong, np.float32)))


@warned("Undefined data reaches output 0")
def garbage_is_accumulated(x, out, wrong):
    total = nl.ndarray((4, 4), np.float32, buffer=nl.psum)
    total += nisa.nc_matmul((nl.ndarray if wrong else nl.ones)((8, 4), np.float32), tile(8, 4))
    total += nisa.nc_matmul(tile(8, 4), tile(8, 4))
    nl.store(out[0:4, 0:4], total)


@pytest.mark.parametrize("name", WARNINGS)
def test_warnings(name):
    (body, text), grid = WARNINGS[name], 2 if name == "instances_overlap" else 1
    with pytest.warns(DeviceWarning, match=re.escape(text)) as caught:
        run(body, True, grid)
    assert_points_into(body, str(caught.pop(DeviceWarning).message))
    run(body, False, grid)


@pytest.mark.parametrize("loop", [nl.affine_range, nl.sequential_range])
def test_adding_to_an_output_by_assignment_needs_sequential_loops(loop):
    @nki.jit
    def kernel(x):
        out, total = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm), nl.zeros(x.shape, x.dtype)
        for _ in loop(2):
            for _ in loop(3):
                total[...] = nl.add(total, nl.load(x))
        nl.store(out, total)
        return out

    if loop is nl.sequential_range:
        return np.testing.assert_allclose(kernel(X), 6 * X, rtol=1e-6)
    with (
        pytest.warns(DeviceWarning),
        pytest.raises(SyntaxError, match="Unexpected output dependencies, missing"),
    ):
        kernel(X)


def test_a_mutable_parameter_must_be_returned():
    def kernel(x: nt.mutable_tensor, is_returned):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        nl.store(x, nl.load(x) + 1)
        nl.store(out, 0)
        return (out, x) if is_returned else out

    with pytest.raises(SyntaxError, match="Mutable kernel parameter not returned by `return` statement"):
        nki.jit(kernel)(X.copy(), False)
    given = X.copy()
    np.testing.assert_equal((nki.jit(kernel)(given, True)[1], given), (X + 1, X + 1))


def test_outputs_must_be_written_and_in_hbm():
    def kernel(x, rows, returns_tile=False):
        out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
        for i in nl.affine_range(rows):
            nl.store(out[i], 1)
        return nl.load(x) if returns_tile else out

    with pytest.raises(SyntaxError, match="`out` is an output of the kernel but was never written to"):
        nki.simulate_kernel(kernel, X, 0)
    with pytest.raises(SyntaxError, match="At least one output parameter"):
        nki.baremetal(lambda x: None)(X)
    with pytest.raises(SyntaxError, match="to be in address space 'hbm'"):
        nki.baremetal(kernel)(X, 128, True)
    np.testing.assert_equal(nki.simulate_kernel(kernel, X, 128, True), X)
    with pytest.warns(DeviceWarning, match="only partly written"):
        nki.simulate_kernel(kernel, X, 127)
    assert nki.simulate_kernel(kernel, X, 128).all()


@pytest.mark.parametrize("place", ["loop", "branch", "function"])
def test_shared_tensors_belong_at_the_top_level(place):
    def declare():
        return nl.ndarray((1, 1), np.float32, buffer=nl.shared_hbm)

    def kernel():
        out = nl.ndarray((1, 1), np.float32, buffer=nl.shared_hbm)
        nl.store(out, 1)
        for _ in range(place == "loop"):
            nl.ndarray((1, 1), np.float32, buffer=nl.shared_hbm)
        if nl.program_id(0) < (place == "branch"):
            nl.ndarray((1, 1), np.float32, buffer=nl.shared_hbm)
        if place == "function":
            declare()
        return out

    with pytest.raises(SyntaxError, match="top level kernel scope"):
        nki.simulate_kernel(nki.jit(kernel)[1])
    assert nki.simulate_kernel(nki.jit(kernel, **ANYWHERE)[1]) == 1


def test_the_language_needs_a_kernel_even_after_one_has_raised():
    def failing(x):
        for _ in nl.affine_range(2):
            nl.load(x)
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        nki.simulate_kernel(failing, X)
    with pytest.raises(RuntimeError, match="Calling NKI API outside of NKI kernels is not supported"):
        nl.zeros((8, 4), np.float32)
    assert not run(lambda *_: None, False).any()


def test_the_stack_allocator_needs_the_middle_end_skipped():
    def kernel(x, out):
        nisa.dma_copy(dst=out, src=x)

    out = np.zeros_like(X)
    with pytest.raises(SyntaxError, match="skip_middle_end_transformations"):
        nki.simulate_kernel(ncc.enable_stack_allocator(kernel), X, out)
    nki.simulate_kernel(ncc.enable_stack_allocator()(ncc.skip_middle_end_transformations(kernel)), X, out)
    np.testing.assert_equal(out, X)


def test_a_sum_over_long_nested_loops_needs_them_sequential(scale):
    trips = 3 * scale

    def summing(x, out, wrong):
        total, loop = tile(128, 256), nl.affine_range if wrong else nl.sequential_range
        for _ in loop(trips):
            for _ in loop(trips):
                total[...] = nl.add(total, 1)
        nl.store(out, total)

    with pytest.warns(DeviceWarning), pytest.raises(SyntaxError, match="missing indices in the dst access"):
        run(summing, True)
    assert (run(summing, False) == 1 + trips**2).all()
