"""The operators that torch-xla runs on the CPU. Each cuts the graph, and is counted."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from localneuron import events
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy import recording, step
from localneuron.frontends.torch.lazy.data import upload
from localneuron.frontends.torch.lazy.tensor import is_lazy, wrap
from localneuron.frontends.torch.lazy.trees import leaves, map_leaves, plain
from localneuron.frontends.torch.private import Op

# torch-xla 2.6 has no kernel for these. Each name stands for its in-place form and its backward too.
# Beside them, any operator outside ATen runs on the CPU, and any whose shape depends on data.
ON_CPU = frozenset(
    """
    _fft_c2c _fft_c2r _fft_r2c _linalg_eigvals complex linalg_eig polar
    _dirichlet_grad _sample_dirichlet _standard_gamma _standard_gamma_grad binomial poisson
    _ctc_loss multi_margin_loss multilabel_margin_loss multilabel_margin_loss_forward
    _embedding_bag _embedding_bag_per_sample_weights segment_reduce _segment_reduce
    adaptive_max_pool3d fractional_max_pool2d fractional_max_pool3d
    col2im grid_sampler_2d grid_sampler_3d im2col
    upsample_bicubic2d upsample_linear1d upsample_nearest1d upsample_nearest3d upsample_trilinear3d
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_lanczos2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    bucketize histc histogram median mode nanmedian searchsorted
    digamma igamma igammac lgamma polygamma
    linalg_ldl_factor_ex linalg_ldl_solve linalg_matrix_exp
    _fake_quantize_learnable_per_channel_affine _fake_quantize_learnable_per_tensor_affine
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_moving_avg_obs_fq_helper
    fake_quantize_per_channel_affine_cachemask fake_quantize_per_tensor_affine_cachemask
    """.split()
)


@cache
def is_listed(op: Op) -> bool:
    name = private.schema(op).name.removeprefix("aten::").removesuffix("_").removesuffix("_backward")
    return op.namespace == "aten" and name in ON_CPU


def on_cpu(op: Op, args: tuple, kwargs: dict[str, Any]) -> Any:
    declared = private.schema(op)
    events.emit(events.Fallback(declared.name, recording.source_of(declared.name)))
    tensors = {id(x): x for x in leaves((args, kwargs)) if is_lazy(x)}
    step.compute(tensors.values())
    with private.plain_dispatch():
        copies = {key: step.fetch(x).clone() for key, x in tensors.items()}

        def to_host(x: Any) -> Any:
            if isinstance(x, torch.device) and x.type == "xla":
                return torch.device("cpu")
            return copies[id(x)] if is_lazy(x) else x

        host_args, host_kwargs = map_leaves(to_host, (args, kwargs))
        results = plain(op(*host_args, **host_kwargs))
        for x in _written(declared, args, kwargs):
            (x if x.shape == copies[id(x)].shape else x.resize_(copies[id(x)].shape)).copy_(copies[id(x)])
    originals = {id(copy): tensors[key] for key, copy in copies.items()} if declared.is_mutable else {}

    def to_device(x: Any) -> Any:
        return originals[id(x)] if id(x) in originals else wrap(upload(x)) if isinstance(x, Tensor) else x

    return map_leaves(to_device, results)


def _written(declared: Any, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
    given = dict(zip((argument.name for argument in declared.arguments), args, strict=False)) | kwargs
    names = (a.name for a in declared.arguments if a.alias_info is not None and a.alias_info.is_write)
    return [x for name in names for x in leaves(given.get(name)) if is_lazy(x)]
