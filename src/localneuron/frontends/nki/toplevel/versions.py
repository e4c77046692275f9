"""What each version of `nki` accepts, and the version and chip that kernels are traced for."""

# ruff: noqa: C408

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from localneuron import settings
from localneuron.settings import kernels as kernel_settings
from localneuron.simulations import current_simulation
from localneuron.targets import releases
from localneuron.targets.chips import INF1


@dataclass(frozen=True)
class Version:
    """One minor version. The defaults are those of the first."""

    name: str = "0.1"
    added: str = ""  # The names and parameters that are new in it.
    dma_reaches_psum: bool = True
    copy_takes_dtype: bool = True  # `tensor_copy` ignores it, and the tutorials of the time pass it.
    checks_memset_type: bool = False
    returns_only_shared_hbm: bool = False
    checks_reduced_axes: bool = False
    needs_enum_members: bool = False
    checks_transposed_shape: bool = False
    checks_reshaped_size: bool = False
    rsqrt_reads_psum: bool = True
    doubles_mx_scale: bool = False
    parses_dynamic_loops: bool = True  # `nl.dynamic_range` and `while register:`, by default.
    reads_lnc_setting: bool = False
    transposes_in_matmul: bool = False
    needs_index_count: bool = False  # In `local_gather`.
    has_known_default_lnc: bool = True  # Of 1. A change to 2 is announced.
    deprecated: frozenset[str] = frozenset()


_CHANGES: tuple[dict[str, Any], ...] = (
    dict(name="0.2"),
    dict(
        name="0.3", added="simulate exponential all_to_all_v",
        dma_reaches_psum=False, checks_memset_type=True, returns_only_shared_hbm=True,
        checks_reduced_axes=True, needs_enum_members=True, copy_takes_dtype=False,
    ),
    dict(name="0.4", added="abs_max abs_min activate2", checks_transposed_shape=True),
    dict(
        name="0.5", added="indirect",
        checks_reshaped_size=True, rsqrt_reads_psum=False, doubles_mx_scale=True,
    ),
    dict(
        name="0.6", added="fori_loop while_loop topk all_gather_v", deprecated=frozenset({"dynamic_range"})
    ),
    dict(
        name="0.7",
        added="tiles blocks alloc_tiles alloc_blocks log1p profiler_region_open profiler_region_close "
        "scalar_load scalar_store scalar_alu sendrecv_compute from_partition_op all_gather_v_prepare "
        "all_to_all_v_prepare",
        parses_dynamic_loops=False, reads_lnc_setting=True,
    ),
    dict(
        name="0.8",
        added="execute multi_rank_execute multi_rank_simulate nki.lnc self_index_in_replica_group",
        has_known_default_lnc=False, transposes_in_matmul=True, needs_index_count=True,
        deprecated=frozenset(
            "dynamic_range sendrecv sendrecv_compute core_barrier register_alloc register_move register_load "
            "register_store".split()
        ),
    ),
)  # fmt: skip
VERSIONS = {x.name: x for x in accumulate(_CHANGES, lambda old, new: replace(old, **new), initial=Version())}
_ADDED_IN = {name: version for version in VERSIONS.values() for name in version.added.split()}


def release() -> releases.Release:
    """Return the simulation's release, or the newest if that one has no `nki`."""
    chosen = current_simulation().release
    return chosen if chosen.nki else releases.LATEST


def full_name() -> str:
    return str(release().nki)


def selected() -> Version:
    return VERSIONS[".".join(full_name().split(".")[:2])]


def later_version(name: str, version: Version) -> Version | None:
    """Return the version that added `name`, if `version` lacks it."""
    order, first = list(VERSIONS), _ADDED_IN.get(name)
    return first if first and order.index(first.name) > order.index(version.name) else None


def names_instance() -> bool:
    """Whether the user chose the instance. A launcher also sets the variable for its default."""
    return bool(settings.INSTANCE.get()) and settings.LAUNCHED.get() != "default"


def target() -> str:
    """Return the overriding target, or the instance's. Without either it is the newest release's."""
    if named := kernel_settings.NKI_TARGET.get():
        return kernel_settings.NKI_TARGETS.get(named, named)
    simulation = current_simulation()
    if names_instance() or simulation.instance.chip.has_gen3_instructions:
        return simulation.instance.type.target or INF1
    return releases.LATEST.default_instance.partition(".")[0]
