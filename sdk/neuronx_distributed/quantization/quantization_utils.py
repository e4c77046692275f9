from localneuron.libraries.nxdi.quantization import (
    convert_qint8_to_int8_state_dict,
    quantize_pytorch_model_per_channel_symmetric,
    quantize_pytorch_model_per_tensor_symmetric,
)

__all__ = [
    "convert_qint8_to_int8_state_dict",
    "quantize_pytorch_model_per_channel_symmetric",
    "quantize_pytorch_model_per_tensor_symmetric",
]
