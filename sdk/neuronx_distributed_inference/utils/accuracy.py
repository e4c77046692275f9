from localneuron.libraries.nxdi.accuracy import (
    check_accuracy,
    check_accuracy_logits,
    get_generate_outputs,
    get_generate_outputs_from_token_ids,
)

__all__ = [
    "check_accuracy",
    "check_accuracy_logits",
    "get_generate_outputs",
    "get_generate_outputs_from_token_ids",
]
