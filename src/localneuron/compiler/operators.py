"""The operator lists that `neuronx-cc` and Inf1's `neuron-cc` publish. What is refused is in `refusals`."""

# For display only. The real list leaves out much that compiles, such as convolution.
LISTED = """
Abs Add Allgather Allreduce Atan2 Batchnorm Batchnormgrad Batchnorminference BitcastConvertType Broadcast
BroadcastInDim Ceil Clamp Compare Concatenate Constant ConstantLiteral ConvertElementType Cos Customcall Div
Dot DotGeneral DynamicUpdateSlice Eq Exp Floor Gather Ge GetTupleElement Gt Iota Le Log LogicalAnd
LogicalNot Lt Max Min Mul Ne Neg Pad Pow Reduce Reshape Rev RngBitGenerator RngUniform Rsqrt Scatter Select
SelectAndScatter ShiftRightLogical Sign Sin Slice Sqrt Sub Tanh Transpose Tuple
""".split()


# Inf1's lists, as of its last release. This one is for TensorFlow 1 graphs.
# `Log` was listed by mistake, and withdrawn.
INF1_TENSORFLOW = frozenset(
    """
    Abs Add AddV2 AdjustContrastv2 AdjustSaturation All ArgMax ArgMin AvgPool BatchMatMul BatchMatMulV2
    BatchToSpaceND BiasAdd BroadcastTo Cast Ceil Cholesky Concat ConcatV2 Const Conv2D Conv2DBackpropInput
    Conv3D Cos CropAndResize DepthwiseConv2dNative Equal Erf Exp ExpandDims Fill Floor FloorDiv FusedBatchNorm
    FusedBatchNormV3 Greater GreaterEqual HSVToRGB Identity InvertPermutation IsNan L2Loss LRN LeakyRelu Less
    LessEqual Log1p LogSoftmax LogicalAnd LogicalNot LogicalOr MatMul MatrixBandPart MatrixDiag MatrixSetDiag
    MatrixTriangularSolve Max MaxPool MaxPool3D Maximum Mean Min Minimum MirrorPad Mul Neg NoOp NotEqual Pack
    Pad PadV2 Placeholder Pow Prod RGBToHSV RandomUniform Range Rank RealDiv Reciprocal Relu Relu6 Reshape
    ResizeBilinear ResizeNearestNeighbor ReverseV2 Round Rsqrt Select Shape Sigmoid Sign Sin Size Slice
    Softmax SoftmaxCrossEntropyWithLogits Softplus SpaceToBatchND Split SplitV Sqrt Square SquaredDifference
    Squeeze StopGradient StridedSlice Sub Sum Tanh Tile Transpose Unpack UnsortedSegmentSum Unstack ZerosLike
    """.split()
)

# What `tensorflow.neuron.trace` is said to accelerate. The list is not exhaustive.
INF1_TENSORFLOW_2 = frozenset(
    """
    Add AddN AddV2 BatchMatMul BatchMatMulV2 BiasAdd Cast Const Cumsum Einsum Erf Exp ExpandDims
    FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 Greater Identity LeakyRelu MatMul Max Maximum Mean
    Minimum Mul Neg Pack RealDiv Relu Relu6 Reshape Rsqrt Sigmoid Softmax Split SplitV Sqrt Square
    SquaredDifference Squeeze StridedSlice Sub Sum Tanh Transpose Unpack
    """.split()
)

# `log` was listed by mistake, and withdrawn.
INF1_MXNET = frozenset(
    """
    Activation BatchNorm Cast Concat Convolution Convolution_v1 Deconvolution Dropout Flatten FullyConnected
    LayerNorm LeakyReLU Pad Pooling Pooling_v1 RNN Reshape SequenceMask SliceChannel Softmax SwapAxis
    UpSampling __add_scalar__ __div_scalar__ __mul_scalar__ __pow_scalar__ __rdiv_scalar__ __rpow_scalar__
    __rsub_scalar__ __sub_scalar__ _arange _contrib_arange_like _contrib_div_sqrt_dim
    _contrib_interleaved_matmul_encdec_qk _contrib_interleaved_matmul_encdec_valatt
    _contrib_interleaved_matmul_selfatt_qk _contrib_interleaved_matmul_selfatt_valatt _copy _div_scalar
    _equal_scalar _full _greater_equal_scalar _greater_scalar _lesser_equal_scalar _lesser_scalar _maximum
    _maximum_scalar _minimum _minimum_scalar _minus_scalar _mul_scalar _not_equal_scalar _ones _plus_scalar
    _power_scalar _rdiv_scalar _rminus_scalar _rnn_param_concat _zeros amp_cast amp_multicast arctan batch_dot
    broadcast_add broadcast_axis broadcast_div broadcast_equal broadcast_greater broadcast_greater_equal
    broadcast_lesser broadcast_lesser_equal broadcast_like broadcast_maximum broadcast_minimum broadcast_mod
    broadcast_mul broadcast_not_equal broadcast_sub ceil clip concat cos elemwise_add elemwise_div
    elemwise_mul elemwise_sub erf exp expand_dims flatten floor gather_nd log_softmax max mean min negative
    ones_like pad relu repeat reshape reshape_like reverse rsqrt sigmoid sin slice slice_axis slice_like
    softmax split sqrt square squeeze stack sum tanh tile transpose where zeros_like
    """.split()
)

# `aten::embedding` was withdrawn for being slow.
INF1_PYTORCH = frozenset(
    """
    aten::Int aten::ScalarImplicit aten::__and__ aten::_convolution aten::_convolution_mode
    aten::_shape_as_tensor aten::_weight_norm aten::abs aten::adaptive_avg_pool1d aten::adaptive_avg_pool2d
    aten::adaptive_max_pool1d aten::adaptive_max_pool2d aten::add aten::add_ aten::addmm aten::all aten::amax
    aten::amin aten::any aten::arange aten::argmax aten::argmin aten::avg_pool2d aten::baddbmm
    aten::batch_norm aten::bmm aten::broadcast_tensors aten::broadcast_to aten::bucketize aten::cat aten::ceil
    aten::chunk aten::clamp aten::clamp_max aten::clamp_min aten::clip aten::clone aten::constant_pad_nd
    aten::contiguous aten::cos aten::detach aten::dimension_value aten::div aten::dot aten::dropout
    aten::einsum aten::embedding_renorm_ aten::empty aten::empty_like aten::eq aten::erf aten::exp
    aten::expand aten::expand_as aten::eye aten::fill_ aten::flatten aten::flip aten::floor aten::floor_divide
    aten::full aten::full_like aten::ge aten::gelu aten::group_norm aten::gt aten::hardsigmoid aten::hardswish
    aten::hardtanh aten::hardtanh_ aten::index_select aten::instance_norm aten::isnan aten::layer_norm
    aten::le aten::leaky_relu aten::linear aten::log aten::log2 aten::log_softmax aten::logical_and
    aten::logical_not aten::logical_or aten::logical_xor aten::lt aten::masked_fill aten::matmul aten::max
    aten::max_pool2d aten::max_pool2d_with_indices aten::max_pool3d aten::mean aten::meshgrid aten::min
    aten::mm aten::movedim aten::mul aten::mv aten::ne aten::neg aten::new_empty aten::new_ones aten::numel
    aten::one_hot aten::ones aten::ones_like aten::permute aten::pixel_shuffle aten::pow aten::prelu
    aten::reciprocal aten::reflection_pad2d aten::relu aten::relu_ aten::remainder aten::repeat
    aten::repeat_interleave aten::reshape aten::roll aten::rsqrt aten::rsub aten::scalarImplicit aten::select
    aten::sigmoid aten::silu aten::sin aten::size aten::slice aten::softmax aten::softplus aten::split
    aten::split_with_sizes aten::sqrt aten::squeeze aten::stack aten::sub aten::sum aten::t aten::tanh
    aten::tensor_split aten::tensordot aten::threshold aten::to aten::topk aten::transpose aten::tril
    aten::triu aten::true_divide aten::trunc aten::type_as aten::unbind aten::unsqueeze
    aten::upsample_bilinear2d aten::upsample_nearest2d aten::values aten::view aten::zero_ aten::zeros
    aten::zeros_like prim::Constant prim::DictConstruct prim::GetAttr prim::ImplicitTensorToNum
    prim::ListConstruct prim::ListUnpack prim::NumToTensor prim::TupleConstruct prim::TupleUnpack
    """.split()
)

# Supported in some of their uses.
INF1_PYTORCH_LIMITED = frozenset(
    """
    aten::_pack_padded_sequence aten::_pad_packed_sequence aten::lstm aten::max_pool3d_with_indices aten::norm
    aten::where
    """.split()
)

# The manual has no list of its own for XLA on Inf1, which has no collectives.
INF1_XLA = frozenset(LISTED) - {"Allgather", "Allreduce"}

INF1_BY_FRAMEWORK = {"TENSORFLOW": INF1_TENSORFLOW, "MXNET": INF1_MXNET, "XLA": INF1_XLA}
