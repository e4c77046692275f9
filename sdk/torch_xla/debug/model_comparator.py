from localneuron.frontends.torch.xla.comparator import (
    compare,
    compare_tensors,
    configure,
    save,
    tensor_file_compare,
)
from localneuron.frontends.torch.xla.comparator import main as _main

__all__ = ["compare", "compare_tensors", "configure", "save", "tensor_file_compare"]

if __name__ == "__main__":
    _main()
