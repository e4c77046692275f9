"""Tensor-parallel linear layers and embeddings."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from localneuron import differences, overlay
from localneuron.errors import DeviceError, is_internal
from localneuron.libraries import dry_run, options
from localneuron.libraries.nxd import mappings
from localneuron.libraries.nxd.grid import tensor_group
from localneuron.libraries.nxd.groups import Group, RecordedGroup
from localneuron.libraries.nxd.random import get_xla_rng_tracker
from localneuron.libraries.nxd.splits import Split, mark

Init = Callable[[Tensor], Any]
Device = torch.device | str | None
Pad = bool | Literal["also in training"]

ALSO_IN_TRAINING: Pad = "also in training"  # For our own decoder, which takes any degree.

_MAX_INITIALIZED_IN_DRY_RUN = 2**16

linear_init: Init = partial(nn.init.kaiming_uniform_, a=math.sqrt(5))

_PADDED_IN_TRAINING = differences.Refusal(
    "A parallel layer with `pad=True` cannot be called in training mode.",
    "real library",
    fix="Call model.eval() for inference. For training, make the size a multiple of the degree.",
)
_UNSUMMED_GRADIENT = differences.DeviceFault(
    "Without sequence parallelism, `ColumnParallelLinear` does not sum its input's gradient over the ranks "
    "if "
    "`reduce_dtype` is not the layer's own type. Here it does.",
    "real library",
    fix="Pass the layer's own type as reduce_dtype.",
)
_UNREDUCED_EMBEDDING = differences.DeviceFault(
    "A sequence-parallel `ParallelEmbedding` with a `sequence_dimension` above 0 returns each rank's partial "
    "result. Here it is reduced and scattered.",
    "real library",
    fix="Make the embedding without sequence parallelism, and call scatter_to_sequence_parallel_region on "
    "it.",
)
differences.Matched(
    "`ParallelEmbedding` takes `padding_idx=0` for none, and trains that row.", "real library"
)
_TILED = differences.IgnoredOption("`tile_cc` of NxD's layers", "A collective is predicted as one transfer.")
differences.Matched("A layer's size must divide by the degree, unless it is padded.", "manual")
differences.Matched(
    "A layer that is made on the device draws its own shard there, from the stream that "
    "`model_parallel_xla_manual_seed` seeds. On the CPU it draws the whole weight and cuts it.",
    "real library",
)
differences.Harmless(
    "In training, `ParallelEmbedding` needs no `use_spmd_rank`: each rank has its own graph."
)


def bias_init(inputs: int) -> Init:
    bound = 1 / math.sqrt(inputs) if inputs else 0
    return partial(nn.init.uniform_, a=-bound, b=bound)


class ParallelLayer(nn.Module):
    """A layer with sharded weights. On the CPU, one seed gives the same model at every degree."""

    pad: Pad = False

    def __init__(self, process_group: Any, dtype: torch.dtype, device: Device) -> None:
        super().__init__()
        self.tensor_model_parallel_group = self.tensor_parallel_group = tensor_group(process_group)
        self.dtype, self.device = dtype, device or None
        self.splits: dict[str, Split] = {}

    def _declare(self, name: str, whole_shape: Sequence[int], split: Split | None = None) -> None:
        shape = [sum(split.shares) if split and d == split.dim else n for d, n in enumerate(whole_shape)]
        data = torch.empty(shape, dtype=self.dtype, device=self.device)
        self.register_parameter(name, nn.Parameter(data, data.is_floating_point()))
        if split:
            self.splits[name] = split
            mark(getattr(self, name), split)

    @torch.no_grad()
    def _initialize(self, name: str, init: Init) -> Tensor | None:
        """Initialise a parameter, and return it unsharded. A dry run skips large ones."""
        shard, split = getattr(self, name), self.splits.get(name)
        if shard is None or shard.is_meta:
            return None
        if shard.numel() > _MAX_INITIALIZED_IN_DRY_RUN and dry_run.is_active():
            overlay.note_zeros()
            return None
        if name == "weight" and self.device and torch.device(self.device).type == "xla":
            with get_xla_rng_tracker().fork():
                init(shard)
            return None
        shape = split.whole_shape(shard) if split else shard.shape
        whole = torch.empty(shape, dtype=torch.float32, device="cpu")
        init(whole)
        whole = whole.to(shard.dtype)
        shard.copy_(split.cut(whole, self.tensor_model_parallel_group.rank()) if split else whole)
        return whole

    def _order_ranks(self, rank_ordering: Sequence[int] | None) -> None:
        for name in self.splits if rank_ordering else ():
            vars(getattr(self, name))["rank_ordering"] = rank_ordering

    def _check_padding(self) -> None:
        if self.pad is True and self.training:
            _PADDED_IN_TRAINING.refuse(
                "`pad=True` is only supported for inference. Set model.eval()",
                cause=f"this {type(self).__name__} has pad=True, and is in training mode",
            )

    def init_weight_cpu(self) -> None:
        raise NotImplementedError

    def initialize_weight_and_bias(self) -> None:
        self.init_weight_cpu()

    def reset_parameters(self) -> None:
        self.initialize_weight_and_bias()


class _Columns(torch.autograd.Function):
    """Column-parallel matmuls. Under sequence parallelism it saves only this rank's tokens."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, group: Group, dim: int | None, dtype: torch.dtype | None, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        context.save_for_backward(x, *weights)
        context.settings = group, dim, dtype
        whole = x if dim is None else group.all_gather(x, dim)
        return tuple(functional.linear(whole, weight) for weight in weights)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), (group, dim, dtype) = context.saved_tensors, context.settings
        wanted, of_input = context.needs_input_grad[4:], None
        whole = group.all_gather(x, dim) if dim is not None and any(wanted) else x
        if context.needs_input_grad[0]:
            terms = [g @ weight.to(g.dtype) for g, weight in zip(gradients, weights, strict=True)]
            term = sum(terms[1:], terms[0]).to(dtype or x.dtype)
            of_input = group.all_reduce(term) if dim is None else group.reduce_scatter(term, dim)
        rows = whole.reshape(-1, whole.shape[-1])
        of_weights = (
            g.reshape(-1, g.shape[-1]).T @ rows.to(g.dtype) if is_wanted else None
            for g, is_wanted in zip(gradients, wanted, strict=True)
        )
        return of_input, None, None, None, *of_weights


class ParallelLinear(ParallelLayer):
    """The base of the column-parallel, row-parallel and QKV layers."""

    def _configure(
        self, is_sequence_parallel: bool, dim: int | None, reduce_dtype: torch.dtype | None, init: Init | None
    ) -> None:
        self.sequence_parallel_enabled, self.sequence_dimension = is_sequence_parallel, dim or 0
        self.reduce_dtype, self.arg_init_method = reduce_dtype, init

    def _columns(self, x: Tensor, *weights: Tensor) -> Sequence[Tensor]:
        group = self.tensor_model_parallel_group
        dim = self.sequence_dimension if self.sequence_parallel_enabled else None
        if group.size() > 1 and torch.is_grad_enabled():
            return _Columns.apply(x, group, dim, self.reduce_dtype, *weights)
        whole = x if dim is None else group.all_gather(x, dim)
        return [functional.linear(whole, weight) for weight in weights]


class SingleWeight(ParallelLayer):
    """A layer with one weight and perhaps a bias, which start as PyTorch's do."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    arg_init_method: Init | None
    keep_master_weight: bool

    def init_weight_cpu(self) -> None:
        whole = self._initialize("weight", self.arg_init_method or linear_init)
        self.master_weight = whole if self.keep_master_weight else None

    def initialize_weight_and_bias(self) -> None:
        self.init_weight_cpu()
        inputs = math.prod(self.splits["weight"].whole_shape(self.weight)[1:])
        self._initialize("bias", bias_init(inputs))


class _SingleLinear(SingleWeight, ParallelLinear):
    input_size: int
    output_size: int
    skip_bias_add: bool

    def _with_bias(self, y: Tensor) -> Any:
        if self.skip_bias_add:
            return y, self.bias
        return y if self.bias is None else y + self.bias

    def extra_repr(self) -> str:
        degree = self.tensor_model_parallel_group.size()
        return f"{self.input_size}, {self.output_size}, bias={self.bias is not None}, degree={degree}"


class ColumnParallelLinear(_SingleLinear):
    """A linear layer that is sharded by outputs. With `gather_output`, its bias is replicated."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        gather_output: bool = True,
        dtype: torch.dtype = torch.float32,
        device: Device = None,
        stride: int = 1,
        init_method: Init | None = None,
        sequence_parallel_enabled: bool = False,
        sequence_dimension: int | None = None,
        keep_master_weight: bool = False,
        skip_bias_add: bool = False,
        pad: Pad = False,
        tensor_model_parallel_group: Any = None,
        reduce_dtype: torch.dtype | None = torch.float32,
        rank_ordering: Sequence[int] | None = None,
    ) -> None:
        super().__init__(tensor_model_parallel_group, dtype, device)
        self._configure(sequence_parallel_enabled, sequence_dimension, reduce_dtype, init_method)
        self.input_size, self.output_size, self.gather_output = input_size, output_size, gather_output
        self.stride, self.pad = stride, pad
        self.keep_master_weight, self.skip_bias_add = keep_master_weight, skip_bias_add
        split = Split.even(0, self.tensor_model_parallel_group.size(), output_size, stride, bool(pad))
        self.output_size_per_partition = sum(split.shares)
        self._declare("weight", (output_size, input_size), split)
        self.register_parameter("bias", None)
        if bias:
            self._declare("bias", (output_size,), None if gather_output else split)
        self._order_ranks(rank_ordering)
        self.initialize_weight_and_bias()

    def forward(self, input: Tensor) -> Any:
        self._check_padding()
        (y,) = self._columns(input, self.weight)
        if input.requires_grad and y.requires_grad and self.reduce_dtype not in (None, y.dtype):
            self._report_unsummed_gradient(y.dtype)
        if self.gather_output:
            y = mappings.gather_from_tensor_model_parallel_region(y, self.tensor_model_parallel_group)
            y = self.splits["weight"].unpadded(y, y.dim() - 1)
        return self._with_bias(y)

    def _report_unsummed_gradient(self, dtype: torch.dtype) -> None:
        if self.tensor_model_parallel_group.size() > 1 and not self.sequence_parallel_enabled:
            _UNSUMMED_GRADIENT.report(
                "On the device, the layers before this ColumnParallelLinear get only one rank's gradient",
                cause=f"NxD sums a {self.reduce_dtype} copy of the {dtype} gradient, and then drops the copy",
            )


class RowParallelLinear(_SingleLinear):
    """A linear layer that is sharded by inputs. The partial results are summed in `reduce_dtype`."""

    def __init__(
        self,
        input_size: int,
        output_size: int,
        bias: bool = True,
        input_is_parallel: bool = False,
        dtype: torch.dtype = torch.float32,
        device: Device = None,
        stride: int = 1,
        init_method: Init | None = None,
        sequence_parallel_enabled: bool = False,
        sequence_dimension: int | None = None,
        keep_master_weight: bool = False,
        skip_bias_add: bool = False,
        pad: Pad = False,
        reduce_output: bool = True,
        tensor_model_parallel_group: Any = None,
        reduce_dtype: torch.dtype | None = torch.float32,
        tile_cc: bool = False,
        rank_ordering: Sequence[int] | None = None,
    ) -> None:
        super().__init__(tensor_model_parallel_group, dtype, device)
        options.note_set(_TILED, tile_cc=tile_cc)
        if sequence_parallel_enabled and not input_is_parallel:
            raise DeviceError(
                "To enable `sequence_parallel_enabled`, `input_is_parallel` must be `True`",
                cause="a sequence-parallel row layer follows a column layer that does not gather",
            )
        self._configure(sequence_parallel_enabled, sequence_dimension, reduce_dtype, init_method)
        self.input_size, self.output_size, self.input_is_parallel = input_size, output_size, input_is_parallel
        self.stride, self.pad, self.reduce_output = stride, pad, reduce_output
        self.keep_master_weight, self.skip_bias_add = keep_master_weight, skip_bias_add
        split = Split.even(1, self.tensor_model_parallel_group.size(), input_size, stride, bool(pad))
        self.input_size_per_partition = sum(split.shares)
        self._declare("weight", (output_size, input_size), split)
        self.register_parameter("bias", None)
        if bias:
            self._declare("bias", (output_size,))
            vars(self.bias)["sequence_parallel_enabled"] = sequence_parallel_enabled
        self._order_ranks(rank_ordering)
        self.initialize_weight_and_bias()

    def forward(self, input_: Tensor) -> Any:
        self._check_padding()
        group = self.tensor_model_parallel_group
        if not self.input_is_parallel:
            if padding := self.splits["weight"].sections[-1].padding:
                input_ = functional.pad(input_, (0, padding))
            input_ = mappings.scatter_to_tensor_model_parallel_region(input_, group)
        y = functional.linear(input_, self.weight)
        if self.reduce_output and group.size() > 1:
            term = y.to(self.reduce_dtype or y.dtype)
            y = _reduce(term, group, self.sequence_parallel_enabled, self.sequence_dimension).to(y.dtype)
        return self._with_bias(y)


def _reduce(term: Tensor, group: Group, sequence_parallel: bool, dim: int) -> Tensor:
    if sequence_parallel:
        return mappings.reduce_scatter_to_sequence_parallel_region(term, dim, group)
    return mappings.summed(term, group)


class ParallelEmbedding(ParallelLayer):
    """An embedding that is sharded by vocabulary, or with `shard_across_embedding` by width."""

    weight: nn.Parameter

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        init_method: Init = nn.init.normal_,
        device: Device = None,
        dtype: torch.dtype = torch.float32,
        shard_across_embedding: bool = False,
        pad: Pad = False,
        sequence_parallel_enabled: bool = False,
        tensor_model_parallel_group: Any = None,
        use_spmd_rank: bool = False,
        sequence_dimension: int | None = None,
        tile_cc: bool = False,
        rank_ordering: Sequence[int] | None = None,
    ) -> None:
        super().__init__(tensor_model_parallel_group, dtype, device)
        options.note_set(_TILED, tile_cc=tile_cc)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.num_embeddings, self.embedding_dim, self.init_method = num_embeddings, embedding_dim, init_method
        self.padding_idx = padding_idx % num_embeddings if padding_idx else None
        self.shard_across_embedding, self.pad = shard_across_embedding, pad
        self.sequence_parallel_enabled = sequence_parallel_enabled
        self.sequence_dimension = sequence_dimension or 0
        self._puts_sequence_first = sequence_parallel_enabled and sequence_dimension is None
        group, shape = self.tensor_model_parallel_group, (num_embeddings, embedding_dim)
        is_partial = sequence_parallel_enabled and sequence_dimension and not shard_across_embedding
        if is_partial and group.size() > 1 and not is_internal(sys._getframe(1).f_code.co_filename):
            _UNREDUCED_EMBEDDING.report(
                "On the device, this embedding's result is neither summed over the ranks nor scattered",
                cause="NxD leaves that to the caller when sequence_dimension is above 0",
            )
        dim = int(shard_across_embedding)
        self._declare("weight", shape, Split.even(dim, group.size(), shape[dim], pad=bool(pad)))
        self.num_embeddings_per_partition, self.embedding_dim_per_partition = self.weight.shape
        # A process of its own has a graph of its own, and needs no rank among its weights.
        is_traced = isinstance(group, RecordedGroup)
        self.rank_util = SPMDRank(group.size(), group) if use_spmd_rank and is_traced else None
        self._order_ranks(rank_ordering)
        self.init_weight_cpu()

    @property
    def start_index(self) -> int:
        return (
            0 if self.shard_across_embedding else self.tensor_model_parallel_group.rank() * len(self.weight)
        )

    @property
    def end_index(self) -> int:
        return self.start_index + len(self.weight)

    def init_weight_cpu(self) -> None:
        self._initialize("weight", self.init_method)

    def _look_up(self, rows: Tensor, padding: int | None = None) -> Tensor:
        """As in NxD, the options act on this rank's shard, in which other ranks' tokens read row 0."""
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return functional.embedding(rows, self.weight, padding, *options)

    def forward(self, input_: Tensor) -> Tensor:
        """Under sequence parallelism, [batch, tokens] gives [tokens, batch, width] by default."""
        self._check_padding()
        if self._puts_sequence_first and input_.dim() > 1:
            input_ = input_.transpose(0, 1)
        group, dim, padding = self.tensor_model_parallel_group, self.sequence_dimension, self.padding_idx
        if self.shard_across_embedding or group.size() == 1:
            y = self._look_up(input_, padding)
            y = self.splits["weight"].unpadded(
                mappings.gather_from_tensor_model_parallel_region(y, group), -1
            )
            if self.sequence_parallel_enabled:
                return mappings.scatter_to_sequence_parallel_region(y, dim, group)
            return y
        rows = input_ - (self.start_index if self.rank_util is None else self.rank_util() * len(self.weight))
        is_foreign = (rows < 0) | (rows >= len(self.weight))
        y = self._look_up(rows.masked_fill(is_foreign, 0))
        if padding is not None and y.requires_grad:
            y = torch.where((input_ == padding)[..., None], y.detach(), y)
        return _reduce(y.masked_fill(is_foreign[..., None], 0), group, self.sequence_parallel_enabled, dim)

    def extra_repr(self) -> str:
        return (
            f"{self.num_embeddings}, {self.embedding_dim}, degree={self.tensor_model_parallel_group.size()}"
        )


class SPMDRank(ParallelLayer):
    """Holds the rank as a sharded weight, so that all ranks can run one graph."""

    rank: nn.Parameter

    def __init__(self, world_size: int, tensor_model_parallel_group: Any = None) -> None:
        super().__init__(tensor_model_parallel_group, torch.int32, None)
        self.world_size = world_size
        self._declare("rank", (world_size,), Split.even(0, world_size, world_size))
        self.init_weight_cpu()

    def init_weight_cpu(self) -> None:
        self._initialize("rank", lambda whole: torch.arange(self.world_size, out=whole))

    def get_rank(self) -> Tensor:
        return self.rank

    forward = get_rank


class LayerNorm(nn.LayerNorm):
    """`nn.LayerNorm` whose gradients are marked for summing under sequence parallelism."""

    def __init__(
        self,
        normalized_shape: Any,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        sequence_parallel_enabled: bool = False,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, bias, device, dtype)
        self.sequence_parallel_enabled = sequence_parallel_enabled
        for parameter in self.parameters():
            vars(parameter)["sequence_parallel_enabled"] = sequence_parallel_enabled
