from localneuron.frontends import names as _names
from localneuron.frontends.torch.xla.testing import (
    close_summary_writer,
    get_summary_writer,
    mp_test,
    now,
    print_test_update,
    print_training_update,
    skipIfCUDA,
    write_to_summary,
)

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

_names.follow_release(globals())
