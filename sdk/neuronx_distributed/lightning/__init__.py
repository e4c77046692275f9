from localneuron.libraries.nxd.lightning import (
    NeuronLTModule,
    NeuronTensorBoardLogger,
    NeuronTQDMProgressBar,
    NeuronXLAPrecisionPlugin,
    NeuronXLAStrategy,
)
from localneuron.libraries.nxd.unbuilt import NeuronHooksCallback

__all__ = [
    "NeuronHooksCallback",
    "NeuronLTModule",
    "NeuronTQDMProgressBar",
    "NeuronTensorBoardLogger",
    "NeuronXLAPrecisionPlugin",
    "NeuronXLAStrategy",
]
