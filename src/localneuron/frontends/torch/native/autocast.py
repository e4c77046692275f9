"""The operators that `torch.autocast("neuron")` casts."""

from localneuron import differences
from localneuron.frontends.torch.native import backend
from localneuron.frontends.torch.native.backend import Kernel

differences.Matched(
    '`torch.autocast("neuron")` lowers matmuls and convolutions, and keeps reductions, softmax and losses in '
    "float32. AWS does not list the operators, so they are those of PyTorch's own accelerators.",
    "manual",
)

_OPERATORS = {
    Kernel.CAST_TO_LOWER: """
        _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
        conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear
        addbmm baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell lstm_cell gru_cell
        rnn_tanh_cell
        rnn_relu_cell scaled_dot_product_attention
    """,
    Kernel.CAST_TO_FLOAT32: """
        acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
        pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm
        frobenius_norm.dim nuclear_norm nuclear_norm.dim norm.Scalar norm.ScalarOpt_dim cosine_similarity
        poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss
        smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
        triplet_margin_loss multi_margin_loss binary_cross_entropy binary_cross_entropy_with_logits dist pdist
        cdist renorm logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d
        _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
        upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
        _upsample_bicubic2d_aa
    """,
    Kernel.GIVE_FLOAT32: """
        prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
        linalg_matrix_norm.str_ord sum sum.dim_IntList
    """,
    Kernel.CAST_TO_WIDEST: """
        addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add
    """,
}


def install() -> None:
    for kernel, names in _OPERATORS.items():
        for name in names.split():
            backend.register(name, kernel)
