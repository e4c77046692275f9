from localneuron.frontends import names as _names
from localneuron.frontends.torch.xla.matmul_precision import get_mat_mul_precision, set_mat_mul_precision

__all__ = ["get_mat_mul_precision", "set_mat_mul_precision"]

_names.require_module(__name__)
