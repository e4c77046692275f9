from localneuron.frontends.torch.lazy.donors import (
    allow_outside_steps as _xla_set_enable_alias_with_buffer_donor_config,
)
from localneuron.frontends.torch.lazy.donors import get_buffer_donation as _get_buffer_donation
from localneuron.frontends.torch.lazy.donors import has_no_data as _is_placecholder
from localneuron.frontends.torch.lazy.donors import (
    is_allowed_outside_steps as _xla_get_enable_alias_with_buffer_donor_config,
)
from localneuron.frontends.torch.lazy.donors import set_buffer_donation as _set_buffer_donation
from localneuron.frontends.torch.xla.bindings import all_devices as _xla_get_all_devices
from localneuron.frontends.torch.xla.bindings import buffer_pointer as _unsafe_buffer_pointer
from localneuron.frontends.torch.xla.bindings import default_device as _xla_get_default_device
from localneuron.frontends.torch.xla.bindings import dot_general as _xla_dot_general
from localneuron.frontends.torch.xla.bindings import get_ir_debug as _get_ir_debug
from localneuron.frontends.torch.xla.bindings import set_ir_debug as _set_ir_debug
from localneuron.frontends.torch.xla.bindings import set_mat_mul_precision as _xla_set_mat_mul_precision
from localneuron.frontends.torch.xla.bindings import shape_type as _get_xla_tensor_shape_type
from localneuron.frontends.torch.xla.bindings import sync_multi as _xla_sync_multi
from localneuron.frontends.torch.xla.bindings import tensor_handles as _get_tensors_handle
from localneuron.frontends.torch.xla.bindings import tensor_id as _xla_get_tensor_id
from localneuron.frontends.torch.xla.bindings import tensors_from_aten as _xla_tensors_from_aten
from localneuron.frontends.torch.xla.builder.computations import user_computation as _xla_user_computation
from localneuron.frontends.torch.xla.devices import get_xla_supported_devices as _xla_get_devices
from localneuron.frontends.torch.xla.devices import is_initialized as _xla_runtime_is_initialized
from localneuron.frontends.torch.xla.devices import xla_real_devices as _xla_real_devices
from localneuron.frontends.torch.xla.graph_dumps import tensor_debug_info as _get_xla_tensor_debug_info
from localneuron.frontends.torch.xla.graph_dumps import tensors_dot as _get_xla_tensors_dot
from localneuron.frontends.torch.xla.graph_dumps import tensors_hlo as _get_xla_tensors_hlo
from localneuron.frontends.torch.xla.graph_dumps import tensors_text as _get_xla_tensors_text
from localneuron.frontends.torch.xla.metrics import executed_fallback_ops as _get_executed_fallback_ops
from localneuron.frontends.torch.xla.metrics import increment_counter as _xla_increment_counter
from localneuron.frontends.torch.xla.metrics import metrics_report as _xla_metrics_report
from localneuron.frontends.torch.xla.steps import get_allow_execution as _get_allow_execution
from localneuron.frontends.torch.xla.steps import set_allow_execution as _set_allow_execution

__all__ = [
    "_get_allow_execution",
    "_get_buffer_donation",
    "_get_executed_fallback_ops",
    "_get_ir_debug",
    "_get_tensors_handle",
    "_get_xla_tensor_debug_info",
    "_get_xla_tensor_shape_type",
    "_get_xla_tensors_dot",
    "_get_xla_tensors_hlo",
    "_get_xla_tensors_text",
    "_is_placecholder",
    "_set_allow_execution",
    "_set_buffer_donation",
    "_set_ir_debug",
    "_unsafe_buffer_pointer",
    "_xla_dot_general",
    "_xla_get_all_devices",
    "_xla_get_default_device",
    "_xla_get_devices",
    "_xla_get_enable_alias_with_buffer_donor_config",
    "_xla_get_tensor_id",
    "_xla_increment_counter",
    "_xla_metrics_report",
    "_xla_real_devices",
    "_xla_runtime_is_initialized",
    "_xla_set_enable_alias_with_buffer_donor_config",
    "_xla_set_mat_mul_precision",
    "_xla_sync_multi",
    "_xla_tensors_from_aten",
    "_xla_user_computation",
]
