"""Inf1's NeuronCore Pipeline: one model on several cores in a row."""

from collections.abc import Sequence
from typing import Any

from localneuron import differences, settings
from localneuron.device.cores import Core
from localneuron.device.counters import Cost
from localneuron.device.instance import Instance
from localneuron.device.model import AUTOMATIC, Computation, Model
from localneuron.device.simulation import Simulation
from localneuron.host import xla
from localneuron.runtime_log import log
from localneuron.status import NrtError, Status

differences.Matched(
    "A pipeline's cores share its memory and time evenly. Its values are those of one core.", "inferred"
)


class Pipeline(Model):
    """A model whose memory and time are split over consecutive cores. Its values are computed once."""

    @property
    def stages(self) -> int:
        return self.artifact.compiled.pipeline_cores

    def load(
        self,
        simulation: Simulation,
        start_nc: int = AUTOMATIC,
        nc_count: int = AUTOMATIC,
        *,
        with_tensors: bool = False,
        among: Sequence[Core] = (),
    ) -> None:
        """Load as many copies as `nc_count` has room for."""
        xla.check_process()
        self.check_instance(simulation.instance)
        wanted = self.stages if nc_count == AUTOMATIC else nc_count
        available = min(wanted, len(among or simulation.acquire_cores()) - max(start_nc, 0))
        if available < self.stages:
            raise self._too_few_cores(simulation.instance, max(available, 0))
        super().load(
            simulation, start_nc, wanted - wanted % self.stages, with_tensors=with_tensors, among=among
        )
        busy, latency, flops = self._cost
        self._cost = Cost(busy / self.stages, latency, flops / self.stages)

    def _too_few_cores(self, instance: Instance, available: int) -> NrtError:
        text = f"Insufficient number of NeuronCores: {available}, required: {self.stages}"
        log("ERROR", "NMGR", "kmgr_load_nn_post_metrics", text)
        return NrtError(
            Status.LOAD_NOT_ENOUGH_NC,
            f"Failed to load NN: {self.name}, err: {Status.LOAD_NOT_ENOUGH_NC}. {text}",
            cause=f"the model is a pipeline of {self.stages} cores, and its place has {available} of the "
            f"{len(instance.visible_cores)} on this {instance.type.name}",
            fix=f"Compile with fewer --neuroncore-pipeline-cores, or give it more: see nc_count, "
            f"{settings.RT_NUM_CORES.name} and {settings.INSTANCE.name}.",
        )

    def execute(
        self, inputs: list[xla.Buffer], weights: Computation | None, *args: Any, **kwargs: Any
    ) -> list[xla.Buffer]:
        for _ in range(self.stages - 1):
            super().execute([], None)
        return super().execute(inputs, weights, *args, **kwargs)
