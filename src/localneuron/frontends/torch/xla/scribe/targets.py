"""The targets of Neuron's custom calls."""

AwsNeuronModuleMarkerStartForward = "AwsNeuronModuleMarkerStart-Forward"
AwsNeuronModuleMarkerStartBackward = "AwsNeuronModuleMarkerStart-Backward"
AwsNeuronModuleMarkerEndForward = "AwsNeuronModuleMarkerEnd-Forward"
AwsNeuronModuleMarkerEndBackward = "AwsNeuronModuleMarkerEnd-Backward"
