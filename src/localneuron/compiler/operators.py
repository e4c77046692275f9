"""Which operators the device refuses, and the list that the real compiler prints."""

from typing import NamedTuple


class Refusal(NamedTuple):
    what: str
    fix: str
    evidence: str


SORT = Refusal("sorting", "Use torch.topk, which compiles, or sort on the CPU outside the graph.", "manual")
FFT = Refusal("Fourier transforms", "Multiply by a real DFT matrix, or transform on the CPU.", "public log")
COMPLEX = Refusal("complex numbers", "Keep the real and imaginary parts in two real tensors.", "manual")
DYNAMIC_SHAPE = Refusal(
    "shapes that depend on data",
    "Keep the shape fixed and mask the values instead, with torch.where.",
    "manual",
)
CONTROL_FLOW = Refusal(
    "branches, or loops whose length depends on data",
    "Compute both branches and select between them, or give the loop a fixed length.",
    "manual",
)

# The deny-list. A front end records its own refused operators as custom calls, under these names.
REFUSED = {
    "sort": SORT,
    "aten::sort": SORT,
    "fft": FFT,
    "aten::_fft_c2c": FFT,
    "aten::_fft_c2r": FFT,
    "aten::_fft_r2c": FFT,
    "case": CONTROL_FLOW,
    "if": CONTROL_FLOW,
}

# Where the refused line is a library's, which the user cannot rewrite: by the end of the file's path.
LIBRARY_FIXES = {
    "transformers/integrations/moe.py": 'Load the model with experts_implementation="batched_mm".',
}

# For display only. The real list leaves out much that compiles, such as convolution.
LISTED = """
Abs Add Allgather Allreduce Atan2 Batchnorm Batchnormgrad Batchnorminference BitcastConvertType Broadcast
BroadcastInDim Ceil Clamp Compare Concatenate Constant ConstantLiteral ConvertElementType Cos Customcall Div
Dot DotGeneral DynamicUpdateSlice Eq Exp Floor Gather Ge GetTupleElement Gt Iota Le Log LogicalAnd
LogicalNot Lt Max Min Mul Ne Neg Pad Pow Reduce Reshape Rev RngBitGenerator RngUniform Rsqrt Scatter Select
SelectAndScatter ShiftRightLogical Sign Sin Slice Sqrt Sub Tanh Transpose Tuple
""".split()
