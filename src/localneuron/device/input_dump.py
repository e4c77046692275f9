"""Save the inputs of a failed execution, as `NEURON_RT_DBG_DUMP_INPUTS_ON_ERR` asks."""

import os
import secrets
from collections.abc import Sequence

import numpy as np

from localneuron.errors import HostError
from localneuron.files import atomic_write, make_folder
from localneuron.runtime_log import log


def dump_inputs(inputs: Sequence[np.ndarray], model_name: str, model_id: int) -> None:
    # The model's name comes last: it marks the dump as complete.
    files = {f"input{i}.bin": array.tobytes() for i, array in enumerate(inputs)}
    files["model_name.txt"] = model_name.encode()
    try:
        folder = make_folder(os.path.abspath(f"input_dump_{secrets.randbelow(2**31)}_h_nn_{model_id}"))
        for name, data in files.items():
            with atomic_write(folder / name) as file:
                file.write(data)
        outcome = f"{len(inputs)} input tensors were dumped successfully to directory {folder}"
    except HostError as error:
        outcome = f"{error.text}: {error.cause}"  # The execution's own error matters more.
    log("ERROR", "TDRV", "tensor_dump_inputs", f"{outcome}. Model name is {model_name}")
