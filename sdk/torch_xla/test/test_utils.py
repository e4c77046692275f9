from localneuron.frontends.torch.training.progress import (
    close_summary_writer,
    get_summary_writer,
    now,
    print_test_update,
    print_training_update,
    write_to_summary,
)

__all__ = [
    "close_summary_writer",
    "get_summary_writer",
    "now",
    "print_test_update",
    "print_training_update",
    "write_to_summary",
]
