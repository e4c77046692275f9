"""NxD's optimizers: ZeRO-1, the wrapper that all-reduces and clips, and AdamW with fp32 state."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from localneuron import differences, settings
from localneuron.errors import DeviceValueError
from localneuron.files import make_folder, named
from localneuron.frontends.torch.xla import world
from localneuron.frontends.torch.xla.distributed.zero import ParameterGroups, Scheme, ZeroRedundancyOptimizer
from localneuron.frontends.torch.xla.world import Groups
from localneuron.libraries.nxd import gradients, grid, placement
from localneuron.libraries.nxd.checkpoints import files, untagged
from localneuron.libraries.nxd.checkpoints.saving import PACING
from localneuron.libraries.nxd.groups import Group
from localneuron.libraries.nxd.splits import is_expert_parallel

_UNSUMMED_GRADIENTS = differences.WrongResult(
    "The optimizer wrapper sums the gradients of a split sequence only if the config has "
    "`sequence_parallel`.",
    "real library",
    fix="Pass sequence_parallel=True to neuronx_distributed_config.",
)
_GROUPS_WITH_EXPERTS = differences.Refusal(
    "With expert parallelism, ZeRO-1 takes no `sharding_groups` other than the model's replicas.",
    "real library",
    fix="Leave out sharding_groups.",
    raises=DeviceValueError,
)
differences.Harmless(
    "`NeuronZero1Optimizer` always clips by the whole model's norm, whatever its `grad_norm_groups`.",
    "real library",
)


def full_precision() -> torch.dtype:
    """Return the PyTorch type that the device holds as fp32."""
    return torch.float64 if settings.DOWNCAST_BF16.get() else torch.float32


def get_param_groups_by_weight_decay(
    model: nn.Module, no_decay: Sequence[str], weight_decay: float = 0.01
) -> list[dict[str, Any]]:
    """Return two groups: parameters that decay, and those with any of `no_decay` in their names."""
    groups: list[dict[str, Any]] = [{"params": [], "weight_decay": decay} for decay in (weight_decay, 0.0)]
    for name, parameter in model.named_parameters():
        groups[any(part in name for part in no_decay)]["params"].append(parameter)
    return groups


class NeuronZero1Optimizer(ZeroRedundancyOptimizer):
    """ZeRO-1 that clips by the whole model's norm.

    By default it shards over the model's replicas, and an expert over the ranks that hold that expert.
    """

    def __init__(self, params: Iterable[Any], optimizer_class: Any, *args: Any, **kwargs: Any) -> None:
        self._grid = place = grid.current()
        self._sharers, self._expert_groups = place.replicas, place.expert_replicas.as_lists()
        if given := kwargs.get("sharding_groups"):
            mesh = tuple(map(tuple, world.mesh(given)))
            self._sharers = place.connected(replace(place.replicas, mesh=mesh))
        if place.expert_degree > 1 and self._sharers != place.replicas:
            raise _GROUPS_WITH_EXPERTS.error(
                "Custom sharding group for Zero-1 with expert parallelism is not supported.",
                cause=f"the model's replicas are {place.replicas.as_lists()}",
            )
        kwargs["sharding_groups"] = self._sharers.as_lists()
        super().__init__(params, optimizer_class, *args, **kwargs)

    def _groups_of(self, parameter: Tensor) -> Groups:
        return self._expert_groups if is_expert_parallel(parameter) else self._sharding_groups

    def _sharers_of(self, parameter: Tensor) -> Group:
        return self._grid.expert_replicas if is_expert_parallel(parameter) else self._sharers

    def _levels(self, sharding_scheme: Scheme, parameter: Tensor) -> Sequence[dict[str, Any]]:
        levels = super()._levels(sharding_scheme, parameter)
        if is_expert_parallel(parameter):  # Its gradient is already a sum over several replicas' tokens.
            return [levels[0] | {"scale_factor": 1 / self._grid.expert_degree}]
        return levels

    def state_dict(self) -> dict[str, Any]:
        """Also record what resharding needs: which parameters are experts, and any other groups."""
        state = super().state_dict()
        if self._grid.expert_degree > 1:
            parameters = enumerate(gradients.parameters_of(self))
            state["expert_degrees"] = {
                i: self._grid.expert_degree for i, p in parameters if is_expert_parallel(p)
            }
        if self._sharers != self._grid.replicas:
            state["sharding_groups"] = self._sharers.as_lists()
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = self.state_dict() if self.inited else state_dict
        for key in ("expert_degrees", "sharding_groups"):
            if (saved := state_dict.get(key)) != own.get(key):
                raise DeviceValueError(
                    "The ZeRO-1 state is sharded in another way than this optimizer's",
                    cause=f"its {key} are {saved or 'the default'}, and not {own.get(key) or 'the default'}",
                    fix="Resume with the expert-parallel degree and the sharding_groups that saved it.",
                )
        super().load_state_dict(state_dict)

    def _accumulate(self, parameter: Tensor) -> None:
        if parameter in self._accumulated and parameter.grad is not None:
            # In place, so that the device holds one copy.
            self._accumulated[parameter] += parameter.grad
            parameter.grad = None
            return
        super()._accumulate(parameter)
        vars(parameter)["main_grad"] = self._accumulated[parameter]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._accumulated:
            vars(parameter).pop("main_grad", None)
        super().zero_grad(set_to_none)

    def _shard_parameters(self) -> ParameterGroups:
        if not placement.cpu_mode():
            return super()._shard_parameters()

        def shard(parameter: Tensor) -> Tensor:
            rows = self._shard_tensor(parameter.detach(), self._groups_of(parameter)).to(self.optimizer_dtype)
            return nn.Parameter(rows, parameter.requires_grad)

        return [group | {"params": list(map(shard, group["params"]))} for group in self.param_groups]

    def _reduce_gradients(self, sharding_scheme: Scheme = None) -> None:
        if not placement.cpu_mode():
            super()._reduce_gradients(sharding_scheme)
        else:
            for parameter, shard in self._pairs():
                if (whole := gradients.gradient_of(parameter)) is not None:
                    total = self._sharers_of(parameter).all_reduce(whole.to(shard.dtype))
                    shard.grad = self._shard_tensor(total, self._groups_of(parameter)) / self.local_world_size
        # Scripts that call `model.zero_grad()` cannot reach these.
        for parameter in self._accumulated:
            vars(parameter).pop("main_grad", None)
        self._accumulated.clear()

    @torch.no_grad()
    def _update_parameters(self, sharding_scheme: Scheme = None) -> None:
        if not placement.cpu_mode():
            return super()._update_parameters(sharding_scheme)
        for parameter, shard in self._pairs():
            rows = self._sharers_of(parameter).all_gather(shard, 0)
            parameter.copy_(rows[: len(parameter)] if parameter.dim() else rows[0])

    @torch.no_grad()
    def _clip_grad_norm(self, max_norm: float, norm_type: float = 2.0) -> None:
        weight_of = gradients.weight_of
        terms = [(shard.grad, weight_of(whole)) for whole, shard in self._pairs() if shard.grad is not None]
        place = self._grid
        groups = (
            [place.world]
            if self._sharers == place.replicas
            else [place.tensor, place.pipeline, self._sharers]
        )
        self._grad_norm = gradients.norm_of(terms, groups, placement.get_device(), norm_type)
        gradients.scale_down((gradient for gradient, _ in terms), self._grad_norm, max_norm)

    def _file_in(self, folder: str) -> Path:
        return Path(folder, f"optim.{files.own_name(by_replica=True).removesuffix('.pt')}")

    def save_sharded_state_dict(self, output_dir: str, save_serially: bool = True) -> None:
        if not save_serially:
            untagged.SERIAL_SAVING.note("save_serially")
        folder, state = make_folder(output_dir), self.state_dict()
        placement.mark_step()
        with files.joint_update(
            folder, lambda: named(folder, r"optim\.dp_rank_\d+_tp_rank_\d+_pp_rank_\d+")
        ) as new:
            files.write(state, self._file_in(str(new)))

    def load_sharded_state_dict(self, output_dir: str, num_workers_per_step: int = 8) -> None:
        if num_workers_per_step != 8:
            PACING.note("num_workers_per_step")
        self.load_state_dict(files.read(self._file_in(output_dir)))


class NeuronEPZero1Optimizer(NeuronZero1Optimizer):
    """NxD's name for ZeRO-1 with expert parallelism."""


class NxDOptimizer(torch.optim.Optimizer):
    """Before a step, sums sequence-parallel gradients, averages over the replicas, and clips."""

    def __init__(self, optimizer: torch.optim.Optimizer, nxd_config: dict[str, Any]) -> None:
        self.optimizer, self.nxd_config = optimizer, nxd_config
        self.grad_norm: Tensor | None = None

    def __getattr__(self, name: str) -> Any:
        """Take the parameter groups, the state and the hooks from the wrapped optimizer."""
        if name == "optimizer":
            raise AttributeError(name)
        return getattr(self.optimizer, name)

    def __repr__(self) -> str:
        return f"NxDOptimizer({self.optimizer!r})"

    def state_dict(self) -> dict[str, Any]:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        if self.nxd_config["sequence_parallel"]:
            gradients.allreduce_sequence_parallel_gradients(self.optimizer)
        elif grid.current().tensor.size() > 1 and gradients.sequence_parallel_gradients(self.optimizer):
            _UNSUMMED_GRADIENTS.report(
                "The gradients of sequence-parallel parameters are not summed",
                cause="the config lacks sequence_parallel=True, so each rank learns from its "
                "own tokens alone",
            )
        if isinstance(self.optimizer, ZeroRedundancyOptimizer):
            self.optimizer.step()
            self.grad_norm = self.optimizer.grad_norm
            return loss
        parameters, config = gradients.parameters_of(self.optimizer), self.nxd_config["optimizer_config"]
        gradients.bucket_allreduce_gradients(gradients.gradients_of(parameters))
        if grid.current().expert_degree > 1:
            shared = gradients.gradients_of(p for p in parameters if not is_expert_parallel(p))
            gradients.bucket_allreduce_gradients(shared, reduce_over_ep_group=True)
        if config["grad_clipping"]:
            self.grad_norm = gradients.clip_grad_norm(parameters, config["max_grad_norm"])
        self.optimizer.step()
        return loss


class AdamW_FP32OptimParams(torch.optim.Optimizer):
    """AdamW with fp32 moments, whatever the weights' type. Weight decay comes after the update."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = False,
    ) -> None:
        if lr < 0 or eps < 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(
                f"Invalid lr {lr}, eps {eps} or betas {betas}: none is negative, and betas are below 1"
            )
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"correct_bias": correct_bias})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad.to(full_precision()), group)
        return loss

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, (first, second), rate = self.state[parameter], group["betas"], group["lr"]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(gradient), exp_avg_sq=torch.zeros_like(gradient))
        state["step"] += 1
        mean = state["exp_avg"].mul_(first).add_(gradient * (1 - first))
        square = state["exp_avg_sq"].mul_(second).add_(gradient * gradient * (1 - second))
        if group["correct_bias"]:
            rate *= math.sqrt(1 - second ** state["step"]) / (1 - first ** state["step"])
        moved = parameter - mean / (square.sqrt() + group["eps"]) * rate
        parameter.copy_(moved - moved * (group["lr"] * group["weight_decay"]))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load the moments in fp32. PyTorch would round them to their parameter's type."""
        super().load_state_dict(state_dict | {"state": {}})
        for index, parameter in enumerate(gradients.parameters_of(self)):
            for name, value in state_dict["state"].get(index, {}).items():
                is_moment = name != "step"
                self.state[parameter][name] = (
                    value.to(parameter.device, full_precision(), copy=True) if is_moment else int(value)
                )
