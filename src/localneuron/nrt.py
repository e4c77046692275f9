"""The runtime's C API in Python.

Each `nrt_*` call returns what the C call writes through its pointers, and raises `NrtError`, with the
documented `status`, where the C call returns anything but `NRT_SUCCESS`.
"""

from localneuron.frontends.nrt.models import DType as DType
from localneuron.frontends.nrt.models import ModelHandle as ModelHandle
from localneuron.frontends.nrt.models import TensorInfo as TensorInfo
from localneuron.frontends.nrt.models import TensorUsage as TensorUsage
from localneuron.frontends.nrt.models import nrt_execute as nrt_execute
from localneuron.frontends.nrt.models import nrt_execute_repeat as nrt_execute_repeat
from localneuron.frontends.nrt.models import nrt_free_model_tensor_info as nrt_free_model_tensor_info
from localneuron.frontends.nrt.models import nrt_get_model_instance_count as nrt_get_model_instance_count
from localneuron.frontends.nrt.models import nrt_get_model_nc_count as nrt_get_model_nc_count
from localneuron.frontends.nrt.models import nrt_get_model_tensor_info as nrt_get_model_tensor_info
from localneuron.frontends.nrt.models import nrt_load as nrt_load
from localneuron.frontends.nrt.models import nrt_load_collectives as nrt_load_collectives
from localneuron.frontends.nrt.models import nrt_profile_start as nrt_profile_start
from localneuron.frontends.nrt.models import nrt_profile_stop as nrt_profile_stop
from localneuron.frontends.nrt.models import nrt_unload as nrt_unload
from localneuron.frontends.nrt.session import FrameworkType as FrameworkType
from localneuron.frontends.nrt.session import MemoryStats as MemoryStats
from localneuron.frontends.nrt.session import Version as Version
from localneuron.frontends.nrt.session import nrt_close as nrt_close
from localneuron.frontends.nrt.session import nrt_debug_log_oom_report as nrt_debug_log_oom_report
from localneuron.frontends.nrt.session import nrt_get_total_nc_count as nrt_get_total_nc_count
from localneuron.frontends.nrt.session import nrt_get_version as nrt_get_version
from localneuron.frontends.nrt.session import nrt_get_visible_nc_count as nrt_get_visible_nc_count
from localneuron.frontends.nrt.session import nrt_get_vnc_memory_stats as nrt_get_vnc_memory_stats
from localneuron.frontends.nrt.session import nrt_init as nrt_init
from localneuron.frontends.nrt.tensors import Tensor as Tensor
from localneuron.frontends.nrt.tensors import TensorPlacement as TensorPlacement
from localneuron.frontends.nrt.tensors import TensorSet as TensorSet
from localneuron.frontends.nrt.tensors import nrt_add_tensor_to_tensor_set as nrt_add_tensor_to_tensor_set
from localneuron.frontends.nrt.tensors import nrt_allocate_tensor_set as nrt_allocate_tensor_set
from localneuron.frontends.nrt.tensors import nrt_destroy_tensor_set as nrt_destroy_tensor_set
from localneuron.frontends.nrt.tensors import nrt_get_tensor_from_tensor_set as nrt_get_tensor_from_tensor_set
from localneuron.frontends.nrt.tensors import nrt_tensor_allocate as nrt_tensor_allocate
from localneuron.frontends.nrt.tensors import nrt_tensor_allocate_empty as nrt_tensor_allocate_empty
from localneuron.frontends.nrt.tensors import nrt_tensor_allocate_slice as nrt_tensor_allocate_slice
from localneuron.frontends.nrt.tensors import nrt_tensor_attach_buffer as nrt_tensor_attach_buffer
from localneuron.frontends.nrt.tensors import nrt_tensor_copy as nrt_tensor_copy
from localneuron.frontends.nrt.tensors import nrt_tensor_free as nrt_tensor_free
from localneuron.frontends.nrt.tensors import nrt_tensor_get_size as nrt_tensor_get_size
from localneuron.frontends.nrt.tensors import nrt_tensor_get_va as nrt_tensor_get_va
from localneuron.frontends.nrt.tensors import nrt_tensor_memset as nrt_tensor_memset
from localneuron.frontends.nrt.tensors import nrt_tensor_read as nrt_tensor_read
from localneuron.frontends.nrt.tensors import nrt_tensor_write as nrt_tensor_write
from localneuron.status import NrtError as NrtError
from localneuron.status import Status as Status
