"""The targets of Neuron's custom calls."""

AwsNeuronArgMax = "AwsNeuronArgMax"
AwsNeuronArgMin = "AwsNeuronArgMin"
AwsNeuronErf = "AwsNeuronErf"
AwsNeuronGelu = "AwsNeuronGelu"
AwsNeuronGeluApprxTanh = "AwsNeuronGeluApprxTanh"
AwsNeuronModuleMarkerEndBackward = "AwsNeuronModuleMarkerEnd-Backward"
AwsNeuronModuleMarkerEndForward = "AwsNeuronModuleMarkerEnd-Forward"
AwsNeuronModuleMarkerStartBackward = "AwsNeuronModuleMarkerStart-Backward"
AwsNeuronModuleMarkerStartForward = "AwsNeuronModuleMarkerStart-Forward"
AwsNeuronRmsNorm = "AwsNeuronRmsNorm"
AwsNeuronSilu = "AwsNeuronSilu"
AwsNeuronSoftmax = "AwsNeuronSoftmax"
AwsNeuronTopK = "AwsNeuronTopK"
AwsNeuronTransferWithStaticRing = "AwsNeuronTransferWithStaticRing"

# The real compiler knows these too.
UNBUILT = frozenset(
    "AwsNeuronCollectiveMatmul AwsNeuronCustomNativeKernel AwsNeuronCustomOp AwsNeuronDevicePrint "
    "AwsNeuronDropoutMaskV1 AwsNeuronGeluBackward AwsNeuronIntMatmult AwsNeuronSiluBackward "
    "AwsNeuronSoftmaxBackward ResizeBilinear ResizeNearest ResizeNearestGrad".split()
)
