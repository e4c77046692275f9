"""FSDP: each rank keeps a shard of every parameter, and gathers a module's parameters only to run it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from localneuron import differences
from localneuron.errors import DeviceValueError
from localneuron.frontends.torch import private
from localneuron.frontends.torch.lazy.tensor import read, write
from localneuron.frontends.torch.xla import nested, steps, world
from localneuron.frontends.torch.xla.distributed import collectives, fsdp_checkpoints, fsdp_utils
from localneuron.frontends.torch.xla.distributed.process_group import warn_of_wrapper
from localneuron.frontends.torch.xla.refusals import DeviceTypeError
from localneuron.frontends.torch.xla.world import Groups


class Layout(NamedTuple):
    groups: Groups
    rank: int
    size: int
    multiple: int  # Of a shard's elements.
    compute_dtype: torch.dtype | None
    reduces_in_fp32: bool


class Place(NamedTuple):
    owner: nn.Module
    name: str
    path: str  # Below the wrapped module.


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, layout: Layout) -> Tensor:
        ctx.layout, ctx.dtype = layout, part.dtype
        return _gathered(part, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        layout = ctx.layout
        grad = grad.float() if layout.reduces_in_fp32 else grad
        part = collectives.reduce_scatter("sum", grad, 1 / layout.size, 0, layout.size, layout.groups)
        return part.to(ctx.dtype), None


def _gathered(part: Tensor, layout: Layout) -> Tensor:
    return collectives.all_gather(part.to(layout.compute_dtype or part.dtype), groups=layout.groups)


class Shard:
    """This rank's shard of one parameter, or of several that are flattened. A tied one has many places."""

    def __init__(
        self, members: Sequence[tuple[Tensor, list[Place]]], layout: Layout, keeps_rows: bool
    ) -> None:
        self.members = [(parameter.shape, places) for parameter, places in members]
        self._layout, first = layout, members[0][0]
        # On the CPU, so that the device never holds the whole.
        whole = torch.cat([parameter.detach().cpu().flatten() for parameter, _ in members])
        whole = whole.view(first.shape) if keeps_rows and first.dim() else whole
        missing = -len(whole) % (layout.size * (1 if keeps_rows else layout.multiple))
        part = torch.cat([whole, whole.new_zeros(missing, *whole.shape[1:])]).chunk(layout.size)[layout.rank]
        self.parameter = nn.Parameter(part.to(private.DEVICE), first.requires_grad)

    def gather(self) -> Tensor:
        return _Gather.apply(self.parameter, self._layout)

    def gather_again(self, whole: Tensor) -> None:
        """Gather into `whole` again. Autograd saved views of it, so this frees the forward pass's copy."""
        write(whole, read(_gathered(self.parameter.detach(), self._layout)))

    def views(self, whole: Tensor) -> Iterator[tuple[Place, Tensor]]:
        sizes = [shape.numel() for shape, _ in self.members]
        parts = whole.flatten().split([*sizes, whole.numel() - sum(sizes)])
        for (shape, places), part in zip(self.members, parts, strict=False):
            view = part.view(shape)
            yield from ((place, view) for place in places)


_SHARDED_FLAG = "_is_sharded"

_NO_FORWARD = differences.Refusal(
    "FSDP refuses a module without a `forward`, such as `nn.ModuleList`.",
    "real library",
    fix="Wrap its items.",
)
_NO_FP32 = differences.Refusal(
    "FSDP takes only fp32 parameters.",
    "real library",
    fix="Keep the model in fp32, and pass compute_dtype.",
    raises=DeviceTypeError,
)
_NO_PLACE = differences.Refusal(
    "FSDP's `sharding_groups` needs `sharding_rank` and `sharding_world_size`.",
    "real library",
    raises=DeviceValueError,
)
_SCHEDULING = differences.IgnoredOption(
    "FSDP's `optimization_barrier_in_*`, `reduce_scatter_bucket_size_mb`, "
    "`coalesce_all_gather_ops` and `no_sync`",
    "Each shard has collectives of its own in every pass, which are never merged or moved.",
)
_DEBUGGING = differences.NotBuilt(
    "FSDP's `_debug_*` options, and its `set_gradient_divide_factors`",
    "The options serve torch-xla's own developers, and gradients are always averaged.",
)


def _own_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield the submodules that are not inside a nested FSDP wrapper."""
    if not isinstance(module, XlaFullyShardedDataParallel):
        yield path, module
        for name, child in private.children(module):
            yield from _own_modules(child, f"{path}{name}.")


class _InnerWrapper(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def __getattr__(self, name: str) -> Any:
        module = super().__getattr__("module")
        return module if name == "module" else getattr(module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class XlaFullyShardedDataParallel(nn.Module):
    """The FSDP wrapper. It averages gradients itself, so use `optimizer.step()`, not `xm.optimizer_step`."""

    def __init__(
        self,
        module: nn.Module,
        reshard_after_forward: bool = True,
        flatten_parameters: bool = False,
        execute_sharding_on_init: bool = True,
        optimization_barrier_in_forward: bool = True,
        optimization_barrier_in_backward: bool = True,
        mark_step_on_finalization: bool = False,
        disable_reshard_on_root: bool = True,
        compute_dtype: torch.dtype | None = None,
        buffer_dtype: torch.dtype | None = None,
        fp32_reduce_scatter: bool = False,
        sharding_groups: Groups = None,
        sharding_rank: int | None = None,
        sharding_world_size: int | None = None,
        shard_param_on_dim_0: bool = False,
        pin_layout_in_collective_ops: bool = True,
        reduce_scatter_bucket_size_mb: int | None = 0,
        coalesce_all_gather_ops: bool = False,
        auto_wrap_policy: fsdp_utils.Policy | None = None,
        auto_wrapper_callable: Callable[..., nn.Module] | None = None,
        param_init_fn: Callable[[nn.Module], None] | None = None,
        _shard_size_multiple: int = 128,
        _use_xla_patched_linear: bool = True,
        **debugging: Any,
    ) -> None:
        if isinstance(module, XlaFullyShardedDataParallel):
            raise RuntimeError("This module is wrapped in FSDP already")
        _check(module, debugging)
        if sharding_groups and None in (sharding_rank, sharding_world_size):
            text = "sharding_rank and sharding_world_size must be provided when sharding_groups is specified"
            _NO_PLACE.refuse(text, cause="torch-xla does not work them out")
        unusual = {
            "optimization_barrier_in_forward": not optimization_barrier_in_forward,
            "optimization_barrier_in_backward": not optimization_barrier_in_backward,
            "reduce_scatter_bucket_size_mb": reduce_scatter_bucket_size_mb,
            "coalesce_all_gather_ops": coalesce_all_gather_ops,
        }
        for name in filter(unusual.get, unusual):
            _SCHEDULING.note(name)
        super().__init__()
        warn_of_wrapper("FSDP", "ZeroRedundancyOptimizer")
        ranks = world.group(sharding_groups)
        self.rank, self.world_size = ranks.index(world.global_ordinal()), len(ranks)
        if sharding_rank not in (None, self.rank) or sharding_world_size not in (None, self.world_size):
            raise ValueError(f"By sharding_groups, this is rank {self.rank} of {self.world_size}")
        if auto_wrap_policy:
            inherited: dict[str, Any] = {
                "reshard_after_forward": reshard_after_forward,
                "flatten_parameters": flatten_parameters,
                "compute_dtype": compute_dtype,
                "buffer_dtype": buffer_dtype,
                "fp32_reduce_scatter": fp32_reduce_scatter,
                "execute_sharding_on_init": execute_sharding_on_init,
                "sharding_groups": sharding_groups,
                "sharding_rank": sharding_rank,
                "sharding_world_size": sharding_world_size,
                "shard_param_on_dim_0": shard_param_on_dim_0,
                "param_init_fn": param_init_fn,
                "_shard_size_multiple": _shard_size_multiple,
            }
            wrap = auto_wrapper_callable or XlaFullyShardedDataParallel
            fsdp_utils.wrap_children(module, auto_wrap_policy, lambda child: wrap(child, **inherited))
        self.add_module(fsdp_checkpoints.WRAPPED, module)
        self.sharding_groups, self.compute_dtype = sharding_groups, compute_dtype
        self._reshards, self._keeps_root_whole = reshard_after_forward, disable_reshard_on_root
        self._marks_step, self._is_root = mark_step_on_finalization, True
        for _, inner in self._wrappers():
            inner._is_root = inner is self
        self._materialise(param_init_fn, buffer_dtype or compute_dtype)
        layout = Layout(
            sharding_groups,
            self.rank,
            self.world_size,
            _shard_size_multiple,
            compute_dtype,
            fp32_reduce_scatter,
        )
        self._shards = self._shard(
            layout, flatten_parameters, shard_param_on_dim_0 and not flatten_parameters
        )
        if execute_sharding_on_init:
            steps.mark_step()

    @property
    def _wrapped(self) -> nn.Module:
        return self.get_submodule(fsdp_checkpoints.WRAPPED)

    @property
    def module(self) -> nn.Module:
        """The inner wrapper. torch-xla has one, so libraries reach the model as `module.module`."""
        return _InnerWrapper(self._wrapped)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__(fsdp_checkpoints.WRAPPED), name)

    def __getitem__(self, key: int) -> Any:
        return self._wrapped[key]  # type: ignore[index]

    def _wrappers(self) -> Iterator[tuple[str, "XlaFullyShardedDataParallel"]]:
        found = self.named_modules()
        return ((path, each) for path, each in found if isinstance(each, XlaFullyShardedDataParallel))

    def _materialise(
        self, initialise: Callable[[nn.Module], None] | None, buffer_dtype: torch.dtype | None
    ) -> None:
        if any(parameter.is_meta for parameter in self._wrapped.parameters()):
            (initialise or _reset)(self._wrapped)
        for _, owner in _own_modules(self._wrapped):
            for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False):
                setattr(
                    owner,
                    name,
                    buffer.to(private.DEVICE, buffer_dtype if buffer.is_floating_point() else None),
                )

    def _shard(self, layout: Layout, flattens: bool, keeps_rows: bool) -> list[Shard]:
        """Replace each parameter by its shard, under the same name, so that lookups by name still work."""
        places: dict[Tensor, list[Place]] = {}
        for path, owner in _own_modules(self._wrapped):
            for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
                if getattr(parameter, _SHARDED_FLAG, False):
                    raise ValueError(
                        f"{path}{name} is tied to a parameter in another FSDP wrapper: wrap them together"
                    )
                if parameter.dtype != torch.float32:
                    _NO_FP32.refuse(
                        "only fp32 parameters are supported", cause=f"{path}{name} is {parameter.dtype}"
                    )
                places.setdefault(parameter, []).append(Place(owner, name, f"{path}{name}"))
        units: dict[Any, list[tuple[Tensor, list[Place]]]] = {}
        for tensor, held in places.items():
            setattr(tensor, _SHARDED_FLAG, True)
            units.setdefault((tensor.dtype, tensor.requires_grad) if flattens else tensor, []).append(
                (tensor, held)
            )
        shards = [Shard(members, layout, keeps_rows) for members in units.values()]
        for number, shard in enumerate(shards):
            for place in (place for _, held in shard.members for place in held):
                setattr(place.owner, place.name, None if flattens else shard.parameter)
            if flattens:
                self._wrapped.register_parameter(f"flat_param_{number}", shard.parameter)
        return shards

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._is_root and (dtype := self.compute_dtype):
            args, kwargs = nested.replace((args, kwargs), _is_float, lambda xs: [x.to(dtype) for x in xs])
        wholes = [shard.gather() for shard in self._shards]
        views = [
            pair for shard, whole in zip(self._shards, wholes, strict=True) for pair in shard.views(whole)
        ]
        _expose_full_parameters(views)
        try:
            outputs = self._wrapped(*args, **kwargs)
        finally:
            self._drop_full_parameters()

        def before_backward(grad: Tensor) -> None:
            if views:
                if self._reshards and not (self._is_root and self._keeps_root_whole):
                    for shard, whole in zip(self._shards, wholes, strict=True):
                        shard.gather_again(whole)
                _expose_full_parameters(views)  # A checkpointed module runs again.
                private.after_backward(self._after_backward)
            # The hook lives as long as the loss, and must not keep whole parameters alive with it.
            views.clear()
            wholes.clear()

        def hooked(tensors: list[Tensor]) -> list[Tensor]:
            for tensor in tensors:
                tensor.register_hook(before_backward)
            return tensors

        nested.replace(outputs, lambda x: isinstance(x, Tensor) and x.grad_fn is not None, hooked)
        return outputs

    def _drop_full_parameters(self) -> None:
        for place in (place for shard in self._shards for _, held in shard.members for place in held):
            vars(place.owner).pop(place.name, None)

    def _after_backward(self) -> None:
        self._drop_full_parameters()
        if self._marks_step:
            steps.mark_step()

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Has no effect: gradients are still averaged after each pass, which gives the same sum."""
        _SCHEDULING.note("no_sync")
        yield

    def set_gradient_divide_factors(self, pre: float, post: float, recursive: bool) -> None:
        raise _DEBUGGING.error(
            "set_gradient_divide_factors is not built", cause="gradients are always averaged"
        )

    @property
    def params_with_grad(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.parameters() if parameter.grad is not None]

    def get_original_names_and_sharded_parameters(self) -> list[tuple[str, nn.Parameter]]:
        return [(fsdp_checkpoints.plain_name(name), shard) for name, shard in self.named_parameters()]

    @torch.no_grad()
    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0, groups: Groups = None) -> Tensor:
        """Clip by the gradient norm of the whole model, and return that norm."""
        grads = [parameter.grad for parameter in self.parameters() if parameter.grad is not None]
        norm, groups = torch.nn.utils.get_total_norm(grads, norm_type), groups or self.sharding_groups
        if norm_type == math.inf:
            norm = collectives.all_reduce("max", norm, groups=groups)
        else:
            norm = collectives.all_reduce("sum", norm**norm_type, groups=groups) ** (1 / norm_type)
        torch.nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, norm)
        return norm

    def get_shard_metadata(self) -> dict[str, Any]:
        """Return what to save beside `state_dict()` for `consolidate_sharded_model_checkpoints`."""
        members = {}
        for path, wrapper in self._wrappers():
            prefix = fsdp_checkpoints.plain_name(f"{path}.") if path else ""
            for shard in wrapper._shards:
                members[shard.parameter] = [
                    [[prefix + place.path for place in held], list(shape)] for shape, held in shard.members
                ]
        shards = {key: members[each] for key, each in self.named_parameters(remove_duplicate=False)}
        return {
            "version": fsdp_checkpoints.VERSION,
            "world_size": self.world_size,
            "rank": self.rank,
            "shards": shards,
        }


def _check(module: nn.Module, debugging: dict[str, Any]) -> None:
    if getattr(module.forward, "__func__", None) is nn.Module.forward:
        text = "The module wrapped by FSDP *must define a `forward` method"
        raise _NO_FORWARD.error(text, cause=f"{type(module).__name__} has none")
    for name, value in debugging.items():
        if not name.startswith("_debug_"):
            raise TypeError(f"XlaFullyShardedDataParallel() got an unexpected keyword argument {name!r}")
        if value is True:
            raise _DEBUGGING.error(
                f"FSDP's {name} is not built", cause="it serves torch-xla's own developers"
            )


def _reset(module: nn.Module) -> None:
    """Initialize a module that is on the meta device. Nested wrappers are initialized already."""
    for _, owner in _own_modules(module):
        owner.to_empty(device="cpu", recurse=False)
    with torch.no_grad():
        module.reset_parameters()  # type: ignore[operator]


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _expose_full_parameters(views: list[tuple[Place, Tensor]]) -> None:
    """Shadow each shard with its full parameter: an instance attribute is found before a parameter."""
    for place, view in views:
        vars(place.owner)[place.name] = view
