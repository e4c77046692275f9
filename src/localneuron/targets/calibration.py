"""The cost model's fitted constants: how close real programs come to a chip's peak rates, and overheads."""

from dataclasses import dataclass, replace

TIME_SPREADS = "spread", "ttft_spread", "tpot_spread", "training_spread"
# The share by which a scratchpad may be smaller than we predict. No job is refused for that share alone.
SCRATCHPAD_DOUBT = 0.2


@dataclass(frozen=True)
class Calibration:
    """The constants of one generation of cores. The defaults are the fit's priors."""

    tensor_efficiency: float = 0.8  # The share of the published rate that a stream of instructions reaches.
    vector_efficiency: float = 0.8  # Likewise, for the vector and scalar engines.
    dma_efficiency: float = 0.875  # Of an eager operator's transfers. It is not fitted, nor is the next.
    transfer_seconds: float = 8e-9  # For a short transfer: about that of 4 KiB, from which DMA is efficient.
    packed_efficiency: float = 0.8  # Of loading a NEFF's own constants, which are stored tile by tile.
    strided_efficiency: float = 0.65  # Of tiles that are cut from a tensor in its ordinary layout.
    row_seconds: float = 1e-9  # To start the transfer of one row of such a tile.
    scatter_bytes_per_second: float = 27e9  # Of the rows that a scatter writes: one DMA engine's rate.
    engine_wait: float = 0.6  # The share of the less busy engines' work that the busiest waits for.
    dma_wait: float = 0.3  # The share of the shorter of loading and computing that the longer cannot hide.
    stage_seconds: float = 1e-6  # To fill and drain the engines' pipeline, once for each stage.
    barrier_seconds: float = 5e-6  # For the two halves of a logical core to exchange a stage's results.
    launch_seconds: float = 150e-6  # The framework, the runtime and the driver, once for each execution.
    execution_seconds: float = 40e-6  # The runtime's and the driver's part of that.
    host_bytes_per_second: float = 8e9  # Over PCIe, with the runtime's copies.
    fresh_bytes_per_second: float = 4e9  # At which the host faults in new pages: one in a microsecond.
    collective_seconds: float = 20e-6  # To start a collective and bring its ranks into step.
    hop_seconds: float = 0.3e-6  # For each step of its ring inside an instance.
    network_hop_seconds: float = 200e-6  # For each doubling of its instances.
    pair_bytes_per_second: float = 50e9  # Bus bandwidth between the cores of one device.
    link_efficiency: float = 0.2  # Bus bandwidth, as a share of that of the NeuronLinks in use.
    step_seconds: float = 1e-3  # A server's work on the host for each step: scheduling and streaming.
    sequence_seconds: float = 20e-6  # Likewise, for each sequence in the step.
    prompt_seconds: float = 5e-3  # To receive and tokenise a request, and prepare its inputs.
    rank_seconds: float = 20e-6  # To launch an execution on one more core.
    tracing_seconds: float = 200e-6  # For PyTorch/XLA to trace a projection, with the operators around it.
    tracing_wait: float = 0.2  # The share of the shorter of tracing and running that the longer cannot hide.
    # A range reaches from the prediction divided by its spread, to the prediction multiplied by it.
    spread: float = 2.0  # Of one call of a traced model.
    ttft_spread: float = 2.0
    tpot_spread: float = 2.0
    training_spread: float = 2.0
    memory_spread: float = 1.3
    measurements: int = 0  # The published times of traced models on this generation.
    served_measurements: int = 0  # Likewise, of language models.

    def widened(self, factor: float) -> "Calibration":
        """These constants, with the range of every time wider by a factor."""
        return replace(self, **{name: getattr(self, name) * factor for name in TIME_SPREADS})
