"""`torch.classes.neuron.Runtime`."""

import torch

from localneuron.frontends.torch.inference.placement import checked_place, core_count
from localneuron.frontends.torch.tracing.residence import process
from localneuron.simulations import current_simulation


class Runtime:
    """The process's one runtime, however many of these are made."""

    def initialize(self) -> None:
        """Take this process's cores now, and not at the first load."""
        process.closed = False
        core_count()

    def set_default_neuron_cores(self, start_nc: int, nc_count: int) -> None:
        """Place the models that are loaded from now on. (-1, -1) goes back to round-robin."""
        process.default_place = checked_place(start_nc, nc_count)

    def unsafe_close(self) -> None:
        """Give the cores back. No model loads or runs until `initialize` is called."""
        process.closed = True
        current_simulation().cores.release()


def install() -> None:
    vars(torch.classes.neuron).update(Runtime=Runtime)
