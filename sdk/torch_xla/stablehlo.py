from localneuron.frontends.torch.xla.unbuilt import (
    exported_program_to_stablehlo,
    save_as_stablehlo,
    save_torch_model_as_stablehlo,
)

__all__ = ["exported_program_to_stablehlo", "save_as_stablehlo", "save_torch_model_as_stablehlo"]
