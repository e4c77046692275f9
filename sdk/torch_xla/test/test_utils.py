from localneuron.frontends.torch.xla.progress import (
    close_summary_writer,
    get_summary_writer,
    now,
    print_test_update,
    print_training_update,
    write_to_summary,
)
from localneuron.frontends.torch.xla.testing import mp_test, skipIfCUDA

__all__ = [
    "close_summary_writer",
    "get_summary_writer",
    "mp_test",
    "now",
    "print_test_update",
    "print_training_update",
    "skipIfCUDA",
    "write_to_summary",
]
