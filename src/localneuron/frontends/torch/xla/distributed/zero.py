"""ZeRO-1: each worker keeps the optimizer's state, and a master copy, for its own rows of each parameter.

Libraries subclass this optimizer, so its private methods have torch-xla's names.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch.xla import steps, world
from localneuron.frontends.torch.xla.distributed import collectives
from localneuron.frontends.torch.xla.world import Groups

ParameterGroups = list[dict[str, Any]]
Scheme = Sequence[dict[str, Any]] | None  # Levels of sharding: a group, its size, and a scale of its mean.

_UNMERGED = differences.IgnoredOption(
    "ZeRO-1's `bucket_cap_mb_reduce_scatter`", "Each gradient gets a reduce-scatter of its own."
)


def _parameters(groups: ParameterGroups) -> Iterator[Tensor]:
    return (parameter for group in groups for parameter in group["params"])


class ZeroRedundancyOptimizer(torch.optim.Optimizer):
    """An optimizer with sharded state. By default it clips the gradients to a norm of 1."""

    def __init__(
        self,
        params: Iterable[Any],
        optimizer_class: Callable[..., torch.optim.Optimizer],
        optimizer_dtype: torch.dtype | None = None,
        grad_clipping: bool = True,
        max_norm: float | None = None,
        pin_layout: bool = True,
        sharding_groups: Groups = None,
        grad_norm_groups: Groups = None,
        lazy_init: bool = False,
        bucket_cap_mb_all_gather: int = 0,
        bucket_cap_mb_reduce_scatter: int = 0,
        use_grad_acc_hook: bool = False,
        save_master_weights: bool = False,
        higher_cc_precision: bool = False,
        **defaults: Any,
    ) -> None:
        if bucket_cap_mb_reduce_scatter:
            _UNMERGED.note("bucket_cap_mb_reduce_scatter")
        self.inited = False
        super().__init__(params, defaults)
        self.optimizer_class, self.optimizer_dtype = optimizer_class, optimizer_dtype or torch.float32
        self.grad_clipping, self.max_norm = grad_clipping, 1.0 if max_norm is None else max_norm
        self.pin_layout, self.higher_cc_precision = pin_layout, higher_cc_precision
        self.bucket_cap_mb_all_gather = bucket_cap_mb_all_gather
        self.use_grad_acc_hook, self.save_master_weights = use_grad_acc_hook, save_master_weights
        self.global_world_size, self.global_rank = world.world_size(), world.global_ordinal()
        self._sharding_groups = sharding_groups or [world.group()]
        self._grad_norm_groups = grad_norm_groups
        self._grad_norm: Tensor | None = None
        self._accumulated: dict[Tensor, Tensor] = {}
        self._hooks: list[Any] = []
        if not lazy_init:
            self.init_zero()

    @property
    def grad_norm(self) -> Tensor | None:
        """The gradient norm of the last step, before clipping."""
        return self._grad_norm

    @property
    def sharding_groups(self) -> Groups:
        return self._sharding_groups

    @sharding_groups.setter
    def sharding_groups(self, groups: Sequence[Sequence[int]]) -> None:
        if self.inited:
            raise RuntimeError("The sharding groups cannot change after init_zero()")
        self._sharding_groups = groups

    def init_zero(self) -> None:
        ranks = world.group(self._sharding_groups)
        self.local_world_size, self.local_rank = len(ranks), ranks.index(self.global_rank)
        self.base_optimizer = self.optimizer_class(self._shard_parameters(), **self.defaults)
        self._sync_param_groups(self.base_optimizer.param_groups, self.param_groups)
        self.remove_hooks()
        if self.use_grad_acc_hook:
            for parameter in _parameters(self.param_groups):
                if parameter.requires_grad:
                    self._hooks.append(parameter.register_post_accumulate_grad_hook(self._accumulate))
        self.inited = True

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def get_shape_info(self) -> dict[int, torch.Size]:
        return {index: parameter.shape for index, parameter in enumerate(_parameters(self.param_groups))}

    def allgather_weights_and_update_full_parameter(self, sharding_scheme: Scheme = None) -> None:
        self._update_parameters(sharding_scheme)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self.inited:
            raise RuntimeError("A group cannot be added after init_zero(): pass lazy_init=True")
        super().add_param_group(param_group)

    def _accumulate(self, parameter: Tensor) -> None:
        """Sum the gradients of several backward passes in the optimizer's type."""
        assert parameter.grad is not None
        grad, parameter.grad = parameter.grad.to(self.optimizer_dtype), None
        before = self._accumulated.get(parameter)
        self._accumulated[parameter] = grad if before is None else before + grad

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._accumulated.clear()

    @staticmethod
    def _sync_param_groups(sources: ParameterGroups, targets: ParameterGroups) -> None:
        for source, target in zip(sources, targets, strict=True):
            target.update({name: value for name, value in source.items() if name != "params"})

    def _pad_to_world_size(self, tensor: Tensor, world_size: int) -> Tensor:
        rows = torch.atleast_1d(tensor)
        missing = -len(rows) % world_size
        return torch.cat([rows, rows.new_zeros(missing, *rows.shape[1:])]) if missing else rows

    def _groups_of(self, parameter: Tensor) -> Groups:
        """Return the groups that shard this parameter."""
        return self._sharding_groups

    def _place_in(self, groups: Groups) -> tuple[int, int]:
        if groups is self._sharding_groups:
            return self.local_rank, self.local_world_size
        ranks = world.group(groups)
        return ranks.index(self.global_rank), len(ranks)

    def _shard_tensor(self, tensor: Tensor, groups: Groups = None) -> Tensor:
        rank, size = self._place_in(groups or self._sharding_groups)
        return collectives.own_part(self._pad_to_world_size(tensor, size), rank, size)

    def _shard_parameters(self) -> ParameterGroups:
        def shard(parameter: Tensor) -> Tensor:
            if parameter.device.type != "xla":
                raise ValueError("ZeRO-1 needs its parameters on the device: call model.to(device) first")
            rows = self._shard_tensor(parameter.detach(), self._groups_of(parameter))
            return torch.nn.Parameter(rows.to(self.optimizer_dtype, copy=True), parameter.requires_grad)

        return [group | {"params": list(map(shard, group["params"]))} for group in self.param_groups]

    def _pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Pair each parameter with its shard."""
        return zip(_parameters(self.param_groups), _parameters(self.base_optimizer.param_groups), strict=True)

    def _levels(self, sharding_scheme: Scheme, parameter: Tensor) -> Sequence[dict[str, Any]]:
        groups = self._groups_of(parameter)
        return sharding_scheme or [
            {"scale_factor": 1.0, "sharding_group": groups, "group_size": self._place_in(groups)[1]}
        ]

    def _reduce_gradients(self, sharding_scheme: Scheme = None) -> None:
        for parameter, shard in self._pairs():
            grad = self._accumulated.get(parameter, parameter.grad)
            if grad is not None:
                grad = self._pad_to_world_size(grad, self._place_in(self._groups_of(parameter))[1])
                grad = grad.to(self.optimizer_dtype) if self.higher_cc_precision else grad
                for level in self._levels(sharding_scheme, parameter):
                    size, groups = level["group_size"], level["sharding_group"]
                    scale = level["scale_factor"] / size
                    grad = collectives.reduce_scatter(collectives.REDUCE_SUM, grad, scale, 0, size, groups)
            shard.grad = None if grad is None else grad.to(self.optimizer_dtype)

    @torch.no_grad()
    def _clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> None:
        grads = [shard.grad for _, shard in self._pairs() if shard.grad is not None]
        if not grads:
            return
        total = torch.stack([grad.abs().pow(norm_type).sum() for grad in grads]).sum()
        for groups in (self._sharding_groups, *filter(None, [self._grad_norm_groups])):
            total = collectives.all_reduce(collectives.REDUCE_SUM, total, groups=groups)
        self._grad_norm = norm = total.pow(1 / norm_type)
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)
        for grad in grads:
            grad.mul_(factor)

    @torch.no_grad()
    def _update_parameters(self, sharding_scheme: Scheme = None) -> None:
        by_groups: dict[int, list[tuple[Tensor, Tensor]]] = {}
        for parameter, shard in self._pairs():
            if parameter.requires_grad:
                by_groups.setdefault(id(self._groups_of(parameter)), []).append((parameter, shard))
        for trained in by_groups.values():
            self._gather(trained, self._levels(sharding_scheme, trained[0][0]))

    def _gather(self, trained: list[tuple[Tensor, Tensor]], levels: Sequence[dict[str, Any]]) -> None:
        parts = [shard.to(parameter.dtype) for parameter, shard in trained]
        for level in reversed(levels):
            groups, cap = level["sharding_group"], self.bucket_cap_mb_all_gather
            if cap:
                parts = collectives.all_gather(parts, groups=groups, bucket_cap_mb=cap)
            else:
                parts = [collectives.all_gather(part, groups=groups) for part in parts]
        for (parameter, _), rows in zip(trained, parts, strict=True):
            parameter.copy_(rows[: len(parameter)] if parameter.dim() else rows[0])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, **kwargs: Any) -> Any:
        if not self.inited:
            raise RuntimeError("Call init_zero() before the first step")
        with torch.enable_grad():
            loss = closure and closure()
        scheme = kwargs.pop("sharding_scheme", None)
        self._sync_param_groups(self.param_groups, self.base_optimizer.param_groups)
        self._reduce_gradients(sharding_scheme=scheme)
        if self.grad_clipping:
            self._clip_grad_norm(max_norm=self.max_norm)
        self.base_optimizer.step(**kwargs)
        self.base_optimizer.zero_grad(set_to_none=True)
        self._update_parameters(sharding_scheme=scheme)
        self._sync_param_groups(self.base_optimizer.param_groups, self.param_groups)
        return loss

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["base_state"] = self.base_optimizer.state_dict()["state"]
        state["shape_info"] = self.get_shape_info()
        if self.save_master_weights:
            state["sharded_master_weights"] = {i: shard.data for i, (_, shard) in enumerate(self._pairs())}
        return state

    def _check_shards(self, base_state: dict[int, dict[str, Any]]) -> None:
        for index, (_, shard) in enumerate(self._pairs()):
            for name, value in base_state.get(index, {}).items():
                has_rows = isinstance(value, Tensor) and value.dim() == shard.dim()
                if has_rows and len(value) not in (1, len(shard)):
                    raise ValueError(
                        f"The checkpoint's {name} of parameter {index} has {len(value)} rows, and this "
                        f"rank's shard {len(shard)}: resume with as many workers as saved it"
                    )

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this rank's state. Load the model first: it supplies the master weights if none were saved."""
        if not self.inited:
            self.init_zero()
        self._check_shards(state_dict["base_state"])
        groups = copy.deepcopy(state_dict["param_groups"])
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.base_optimizer.load_state_dict({"state": state_dict["base_state"], "param_groups": groups})
        masters = state_dict.get("sharded_master_weights")
        for index, (parameter, shard) in enumerate(self._pairs()):
            shard.copy_(
                masters[index] if masters else self._shard_tensor(parameter, self._groups_of(parameter))
            )
        if masters:
            self._update_parameters()
        steps.mark_step()
