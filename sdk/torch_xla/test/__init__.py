from torch_xla.test import test_utils

__all__ = ["test_utils"]
