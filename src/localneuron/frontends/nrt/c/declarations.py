"""The runtime's C interface, declared once. The headers, the shim and its Python side are made from this."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from localneuron import differences
from localneuron.frontends.nrt.models import DType, TensorUsage
from localneuron.frontends.nrt.session import FrameworkType
from localneuron.frontends.nrt.tensors import TensorPlacement
from localneuron.status import Status

differences.Harmless(
    "`nrt_dtype_t` has the numbers of 2.24 in every release. `nrt_experimental.h` also includes the headers "
    "for versions and profiles, and `nrt_close` returns a status, as the manual says.",
    "manual",
)
differences.NotBuilt(
    "The functions of the SDK's C headers that are not in `localneuron.nrt`, such as `nrt_inspect_*`",
    "The library is generated from `localneuron.nrt`, so the compiler or the linker names them as missing.",
)


class Definition(NamedTuple):
    """Types or constants."""

    code: str
    comment: str


class Function(NamedTuple):
    result: str
    name: str
    parameters: str
    comment: str

    @property
    def arguments(self) -> list[str]:
        return [] if self.parameters == "void" else re.findall(r"(\w+)(?:,|$)", self.parameters)

    def prototype(self, name: str = "") -> str:
        return f"{self.result}{name or self.name}({self.parameters})"


Items = tuple[Definition | Function, ...]


class Header(NamedTuple):
    includes: tuple[str, ...]
    items: Items


def _function(prototype: str, comment: str) -> Function:
    match = re.fullmatch(r"(.*?)(\w+)\((.*)\)", prototype)
    assert match
    return Function(match[1], match[2], match[3], comment)


def _enum(name: str, prefix: str, members: Mapping[str, int], comment: str) -> Definition:
    tag = f"{name.removesuffix('_t')} " if name.endswith("_t") else ""
    rows = "".join(f"    {prefix}{member} = {int(value)},\n" for member, value in members.items())
    return Definition(f"typedef enum {tag}{{\n{rows}}} {name};", comment)


def _struct(name: str, fields: Iterable[str], comment: str) -> Definition:
    rows = "".join(f"    {field};\n" for field in fields)
    return Definition(f"typedef struct {name} {{\n{rows}}} {name}_t;", comment)


_STATUS: Items = (
    _enum("NRT_STATUS", "NRT_", {**Status.__members__, "EXEC_OOB": Status.OOB}, "What a call returns."),
    _function(
        "const char *nrt_get_status_as_str(NRT_STATUS status)", "The name of a status. Do not free it."
    ),
)

_LOAD = "const void *neff_bytes, size_t size, int32_t start_nc, int32_t nc_count"
_EXECUTE = "nrt_model_t *model, const nrt_tensor_set_t *input_set, nrt_tensor_set_t *output_set"
_CORE: Items = (
    Definition("#define NRT_MAJOR_VERSION 2\n#define NRT_MINOR_VERSION 0", "The version of this interface."),
    Definition("typedef struct nrt_model nrt_model_t;", "A loaded NEFF."),
    Definition("typedef struct nrt_tensor nrt_tensor_t;", "A run of bytes, on a NeuronCore or on the host."),
    Definition("typedef void nrt_tensor_set_t;", "Tensors by name. A set does not own its tensors."),
    _enum("nrt_framework_type_t", "NRT_FRAMEWORK_TYPE_", FrameworkType.__members__, "Who calls the runtime."),
    _enum(
        "nrt_tensor_placement_t",
        "NRT_TENSOR_PLACEMENT_",
        TensorPlacement.__members__,
        "Where a tensor lives.",
    ),
    _enum("nrt_dtype_t", "NRT_DTYPE_", DType.__members__, "The type of a tensor's elements."),
    _struct(
        "nrt_vnc_memory_stats", ("size_t bytes_used", "size_t bytes_limit"), "A core's predicted memory."
    ),
    _function(
        "NRT_STATUS nrt_init(nrt_framework_type_t framework, const char *fw_version, const char "
        "*fal_version)",
        "Take the cores that NEURON_RT_VISIBLE_CORES or NEURON_RT_NUM_CORES names, or else all of them.",
    ),
    _function("NRT_STATUS nrt_close(void)", "Give the cores back, with every model and tensor on them."),
    *(
        _function(f"NRT_STATUS nrt_get_{which}_{core}_count({owner}uint32_t *nc_count)", comment)
        for which, owner, comment in (
            ("total", "", "Count the instance's cores. It needs no nrt_init."),
            ("visible", "", "Count the cores that this process has, or would take."),
            ("model", "const nrt_model_t *model, ", "Count the cores that a model is loaded on."),
        )
        for core in ("nc", "vnc")
    ),
    _function(
        f"NRT_STATUS nrt_load({_LOAD}, nrt_model_t **model)",
        "Load a copy of a NEFF on nc_count cores, from start_nc on. With -1, the runtime chooses.",
    ),
    _function(
        f"NRT_STATUS nrt_load_collectives({_LOAD}, uint32_t g_device_id, uint32_t g_device_count, "
        "nrt_model_t **model)",
        "Load a NEFF with collectives, as one rank of g_device_count. It needs NEURON_RT_ROOT_COMM_ID.",
    ),
    _function("NRT_STATUS nrt_unload(nrt_model_t *model)", "Unload a model, and end its handle."),
    _function(f"NRT_STATUS nrt_execute({_EXECUTE})", "Run a model once, and wait for its outputs."),
    _function(
        f"NRT_STATUS nrt_execute_repeat({_EXECUTE}, int repeat_count)",
        "Run a model several times. Each run reads the outputs of the one before.",
    ),
    _function(
        "NRT_STATUS nrt_tensor_allocate(nrt_tensor_placement_t tensor_placement, int logical_nc_id, "
        "size_t size, const char *name, nrt_tensor_t **tensor)",
        "Allocate size bytes for one of this process's cores. The name is for messages, and may be NULL.",
    ),
    _function(
        "NRT_STATUS nrt_tensor_allocate_empty(const char *name, nrt_tensor_t **tensor)",
        "Make a tensor with no storage, to attach a buffer to.",
    ),
    _function(
        "NRT_STATUS nrt_tensor_allocate_slice(const nrt_tensor_t *tensor_source, size_t offset, size_t size, "
        "const char *name, nrt_tensor_t **tensor_slice)",
        "Make a tensor that shares a part of another's storage, and keeps that storage alive.",
    ),
    _function(
        "NRT_STATUS nrt_tensor_attach_buffer(nrt_tensor_t *tensor, void *buffer, size_t size)",
        "Use the caller's memory as a tensor's storage. It must outlive the tensor.",
    ),
    _function("void nrt_tensor_free(nrt_tensor_t **tensor)", "Free a tensor, and set *tensor to NULL."),
    _function(
        "NRT_STATUS nrt_tensor_read(const nrt_tensor_t *tensor, void *buf, size_t offset, size_t size)",
        "Copy size bytes out of a tensor, from offset on.",
    ),
    _function(
        "NRT_STATUS nrt_tensor_write(nrt_tensor_t *tensor, const void *buf, size_t offset, size_t size)",
        "Copy size bytes into a tensor, from offset on.",
    ),
    _function(
        "NRT_STATUS nrt_tensor_copy(const nrt_tensor_t *src, size_t src_offset, nrt_tensor_t *dst, "
        "size_t dst_offset, size_t size)",
        "Copy size bytes from one tensor to another.",
    ),
    _function(
        "NRT_STATUS nrt_tensor_memset(nrt_tensor_t *tensor, uint64_t offset, int value, size_t size)",
        "Set size bytes of a tensor to one value.",
    ),
    _function("size_t nrt_tensor_get_size(const nrt_tensor_t *tensor)", "A tensor's size in bytes."),
    _function("void *nrt_tensor_get_va(const nrt_tensor_t *tensor)", "The address of a tensor's storage."),
    _function("NRT_STATUS nrt_allocate_tensor_set(nrt_tensor_set_t **result)", "Make an empty set."),
    _function(
        "void nrt_destroy_tensor_set(nrt_tensor_set_t **tensor_set)",
        "Free a set, but not its tensors, and set *tensor_set to NULL.",
    ),
    _function(
        "NRT_STATUS nrt_add_tensor_to_tensor_set(nrt_tensor_set_t *tensor_set, const char *tensor_name, "
        "nrt_tensor_t *tensor)",
        "Put a tensor in a set, under the name that the model knows it by.",
    ),
    _function(
        "NRT_STATUS nrt_get_tensor_from_tensor_set(nrt_tensor_set_t *tensor_set, const char *tensor_name, "
        "nrt_tensor_t **tensor)",
        "Find a tensor by its name in a set. If there is none, *tensor stays as it is.",
    ),
    _function(
        "NRT_STATUS nrt_get_vnc_memory_stats(uint32_t vnc, nrt_vnc_memory_stats_t *stats, "
        "size_t stats_size_in, size_t *stats_size_out)",
        "Give a core's predicted memory use, from release 2.25. stats_size_out may be NULL.",
    ),
)

_EXPERIMENTAL: Items = (
    Definition("#define NRT_TENSOR_NAME_MAX 256", "The room for a name, with its final zero."),
    _enum(
        "nrt_tensor_usage_t", "NRT_TENSOR_USAGE_", TensorUsage.__members__, "What a model uses a tensor as."
    ),
    _struct(
        "nrt_tensor_info",
        (
            "char name[NRT_TENSOR_NAME_MAX]",
            "nrt_tensor_usage_t usage",
            "size_t size",
            "nrt_dtype_t dtype",
            "uint32_t *shape",
            "uint32_t ndim",
        ),
        "One input or output of a model. Its size is in bytes.",
    ),
    _struct(
        "nrt_tensor_info_array",
        ("uint64_t tensor_count", "nrt_tensor_info_t tensor_array[]"),
        "All the inputs and outputs of a model.",
    ),
    _function(
        "NRT_STATUS nrt_get_model_tensor_info(nrt_model_t *model, nrt_tensor_info_array_t **tensor_info)",
        "Describe a model's inputs and outputs. Free the result with nrt_free_model_tensor_info.",
    ),
    _function(
        "NRT_STATUS nrt_free_model_tensor_info(nrt_tensor_info_array_t *tensor_info)",
        "Free a description, with its shapes.",
    ),
    _function(
        "NRT_STATUS nrt_get_model_instance_count(nrt_model_t *model, uint32_t *instance_count)",
        "Count a model's replicas. That many threads can execute it at once.",
    ),
)

_PROFILE = (
    _function(
        "NRT_STATUS nrt_profile_start(nrt_model_t *model, const char *filename)",
        "Start to profile a model. The file is emptied.",
    ),
    _function(
        "NRT_STATUS nrt_profile_stop(const char *filename)", "Write the predicted profile of one execution."
    ),
)

_VERSION: Items = (
    Definition("#define RT_VERSION_DETAIL_LEN 128\n#define GIT_HASH_LEN 64", "The room for each text."),
    _struct(
        "nrt_version",
        (
            *(f"uint64_t rt_{part}" for part in ("major", "minor", "patch", "maintenance")),
            "char rt_detail[RT_VERSION_DETAIL_LEN]",
            "char git_hash[GIT_HASH_LEN]",
        ),
        "The runtime's version in the selected release.",
    ),
    _function(
        "NRT_STATUS nrt_get_version(nrt_version_t *ver, size_t size)",
        "Fill in the first size bytes of a version. It needs no nrt_init.",
    ),
)

HEADERS = {
    "nrt_status.h": Header((), _STATUS),
    "nrt.h": Header(("stdbool.h", "stddef.h", "stdint.h", "nrt/nrt_status.h"), _CORE),
    "nrt_profile.h": Header(("nrt/nrt.h",), _PROFILE),
    "nrt_version.h": Header(("stddef.h", "stdint.h", "nrt/nrt_status.h"), _VERSION),
    "nrt_experimental.h": Header(("nrt/nrt.h", "nrt/nrt_profile.h", "nrt/nrt_version.h"), _EXPERIMENTAL),
}
# The pointers that may be NULL.
OPTIONAL = frozenset({"fw_version", "fal_version", "name", "stats_size_out"})

_ITEMS = [item for header in HEADERS.values() for item in header.items]
FUNCTIONS = [item for item in _ITEMS if isinstance(item, Function)]
DEFINITIONS = "\n".join(item.code for item in _ITEMS if isinstance(item, Definition))
# The shim calls through this table, and Python fills it in.
TABLE = _struct("entries", (each.prototype(f"(*{each.name})") for each in FUNCTIONS), "").code
FINGERPRINT = hashlib.sha256(f"{DEFINITIONS}{TABLE}".encode()).hexdigest()[:16]
