"""The variables of the libraries that serve language models."""

from localneuron.settings.declare import free_text, ignored, switch

COMPILE_WORK_DIR = free_text(
    "BASE_COMPILE_WORK_DIR",
    "a folder",
    "NxD Inference leaves each graph's HLO and NEFF here. Unset, nowhere.",
)
HANDLE_SPECIAL_SCALAR = switch("XLA_HANDLE_SPECIAL_SCALAR", "NxD Inference needs it for `f8e4m3`.")
ignored("XLA_DENSE_GATHER_FACTOR", "a gather is always recorded as a gather")
