from localneuron.frontends.torch.xla.scribe.targets import (
    AwsNeuronModuleMarkerEndBackward,
    AwsNeuronModuleMarkerEndForward,
    AwsNeuronModuleMarkerStartBackward,
    AwsNeuronModuleMarkerStartForward,
)

__all__ = [
    "AwsNeuronModuleMarkerEndBackward",
    "AwsNeuronModuleMarkerEndForward",
    "AwsNeuronModuleMarkerStartBackward",
    "AwsNeuronModuleMarkerStartForward",
]
