"""Tensor-parallel convolutions, sharded by channels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from localneuron import differences
from localneuron.frontends.torch.xla.refusals import DeviceNotImplementedError
from localneuron.libraries.nxd import mappings
from localneuron.libraries.nxd.layers import Device, Init, SingleWeight
from localneuron.libraries.nxd.splits import Split

Pair = int | tuple[int, int]

_UNSUPPORTED = differences.Refusal(
    "NxD's parallel convolutions take no dilation, no groups, and no padding but with zeros.",
    "real library",
    fix="Keep this layer as an nn.Conv2d, which every rank computes.",
    raises=DeviceNotImplementedError,
)
differences.Matched("The parallel convolutions take the arguments of `nn.Conv2d`.", "real library")


class _ParallelConv2d(SingleWeight):
    def __init__(
        self,
        split_dim: int,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: torch.dtype = torch.float32,
        device: Device = None,
        init_method: Init | None = None,
        keep_master_weight: bool = False,
        partition_pad: bool = False,
        tensor_model_parallel_group: Any = None,
    ) -> None:
        super().__init__(tensor_model_parallel_group, dtype, device)
        cause = "NxD shards only a plain convolution"
        if dilation not in (1, (1, 1)):
            _UNSUPPORTED.refuse(f"Non-1 dilation is not yet supported. Received: {dilation}", cause=cause)
        if groups != 1:
            raise _UNSUPPORTED.error(f"Non-1 groups is not yet supported. Received: {groups}", cause=cause)
        if padding_mode != "zeros":
            text = f"Non-zeros padding is not yet supported. Received: {padding_mode}"
            raise _UNSUPPORTED.error(text, cause=cause)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.kernel_size = (kernel_size,) * 2 if isinstance(kernel_size, int) else tuple(kernel_size)
        self.stride, self.padding, self.dilation = stride, padding, dilation
        self.arg_init_method, self.keep_master_weight = init_method, keep_master_weight
        shape = out_channels, in_channels, *self.kernel_size
        split = Split.even(split_dim, self.tensor_parallel_group.size(), shape[split_dim], pad=partition_pad)
        self._declare("weight", shape, split)
        self.register_parameter("bias", None)
        if bias:
            self._declare("bias", (out_channels,), None if split_dim else split)
        self.initialize_weight_and_bias()

    def _convolved(self, x: Tensor) -> Tensor:
        return functional.conv2d(x, self.weight, None, self.stride, self.padding, self.dilation)

    def _with_bias(self, y: Tensor) -> Tensor:
        return y if self.bias is None else y + self.bias[:, None, None]


class OutputChannelParallelConv2d(_ParallelConv2d):
    """An `nn.Conv2d` that is sharded by output channels. So is its bias, even with `gather_output`."""

    def __init__(self, *args: Any, gather_output: bool = True, **kwargs: Any) -> None:
        super().__init__(0, *args, **kwargs)
        self.gather_output = gather_output

    def forward(self, input: Tensor) -> Tensor:
        group = self.tensor_parallel_group
        y = self._with_bias(self._convolved(mappings.copy_to_tensor_model_parallel_region(input, group)))
        if self.gather_output:
            y = mappings.gather_from_tensor_model_parallel_region_with_dim(y, -3, group)
            y = self.splits["weight"].unpadded(y, -3)
        return y

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """Also take a whole bias, as the checkpoints of earlier versions hold."""
        bias = state_dict.get(f"{prefix}bias")
        if self.bias is not None and bias is not None and len(bias) == self.out_channels != len(self.bias):
            state_dict[f"{prefix}bias"] = self.splits["bias"].cut(bias, self.tensor_parallel_group.rank())
        super()._load_from_state_dict(state_dict, prefix, *args)


class InputChannelParallelConv2d(_ParallelConv2d):
    """An `nn.Conv2d` that is sharded by input channels. The partial results are summed."""

    def __init__(self, *args: Any, input_is_parallel: bool = False, **kwargs: Any) -> None:
        super().__init__(1, *args, **kwargs)
        self.input_is_parallel = input_is_parallel

    def forward(self, input: Tensor) -> Tensor:
        group = self.tensor_parallel_group
        if not self.input_is_parallel:
            if padding := self.splits["weight"].sections[-1].padding:
                input = functional.pad(input, (0, 0, 0, 0, 0, padding))
            input = mappings.scatter_to_sequence_parallel_region(input, -3, group)
        return self._with_bias(mappings.summed(self._convolved(input), group))
