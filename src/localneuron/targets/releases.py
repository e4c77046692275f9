"""The releases of the Neuron SDK, with what differs between them. A new one is one more row of `_CHANGES`.

Code elsewhere asks a release for a field, and never compares its name or its versions.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, Literal

from localneuron import settings
from localneuron.errors import SettingError

MARK = "+localneuron"  # Ends the version of each package that stands in for one of AWS's.

# "unconfirmed" is where AWS's pages disagree. "absent" is a stack that the chip has not had so far.
State = Literal["supported", "beta", "maintenance", "unconfirmed", "ended", "absent"]

_INF1, _GEN2, _GEN3 = ("inf1",), ("inf2", "trn1", "trn1n"), ("trn2", "trn3")
_TRAINIUM = ("trn1", "trn1n", *_GEN3)


def _on(targets: tuple[str, ...], state: State, stacks: str) -> dict[tuple[str, str], State]:
    """Give a state to some of `stacks.STACKS`, on some targets."""
    return {(stack, target): state for stack in stacks.split() for target in targets}


_FIRST_SUPPORT = (
    _on(_INF1, "supported", "torch-neuron tensorflow-neuron")
    | _on(_INF1, "maintenance", "mxnet-neuron")
    | _on(_GEN2 + _GEN3, "supported", "xla-inference nxd-inference")
    | _on(_GEN2 + _GEN3, "beta", "jax")
    | _on(_TRAINIUM, "supported", "xla-training nxd-training")
    | _on(_GEN2, "supported", "tensorflow-neuronx")
    | _on((*_GEN2, "trn2"), "maintenance", "transformers-neuronx")
)


@dataclass(frozen=True, kw_only=True)
class Release:
    """One release. The defaults are those of the first."""

    name: str = "2.24"
    date: str = "2025-06-24"
    patch: int | None = None  # The third number, where the user named one.
    support: Mapping[tuple[str, str], State] = field(  # By stack and target. Ask `stacks.support`.
        default_factory=lambda: _FIRST_SUPPORT, compare=False, repr=False
    )
    default_instance: str = "trn1.32xlarge"
    targets: tuple[str, ...] = ("inf1", "inf2", "trn1", "trn1n", "trn2")
    unconfirmed: frozenset[str] = frozenset()  # Fields whose announced change no page confirms.

    # The versions that its packages and tools report.
    neuronx_cc: str = "2.19.8089.0" + MARK
    runtime: str = "2.26.42.0"
    driver: str = "2.22.2.0"
    tools: str = "2.24.54.0"
    torch_neuronx: str = "2.7.0.2.8.6734" + MARK
    native_torch_neuronx: str | None = None
    torch_xla: str = "2.7.0" + MARK
    libneuronxla: str = "2.2.4410.0" + MARK
    nki: str | None = None  # Of the top-level package.
    neuron_cc: str = "1.21.0.0" + MARK
    torch_neuron: str = "1.13.1.2.11.6.0" + MARK
    mx_neuron: str = "1.8.0.2.4.40.0" + MARK
    byteps: str = "0.2.5"
    nxd: str = "0.13.14393" + MARK
    nxd_inference: str = "0.4.7422" + MARK
    nxd_training: str = "1.4.0" + MARK
    transformers_neuronx: str = "0.13.985" + MARK
    jax_neuronx: str = "0.6.0.1.0" + MARK
    tensorflow_neuron: str = "2.10.1.2.12.2.0" + MARK
    tensorflow_neuronx: str = "2.10.1.2.1.0" + MARK

    # The compiler.
    pythons: str = "3.9 to 3.11"  # Those that it runs on.
    default_cast: str = "matmult"  # What `--auto-cast` is when it is not given.
    mixed_precision_accumulation: bool = False  # By default.
    new_flags: frozenset[str] = frozenset()  # Those that the first release lacks.
    has_error_codes: bool = False  # Its errors start with `[NCC_...]`, and each code has a page.
    new_error_codes: frozenset[str] = frozenset()  # Those that came after the first pages.
    refuses_outputs_over_4_gib: bool = True
    adds_booleans_as_or: bool = False
    divides_integers_exactly: bool = False
    compiles_complex64: bool = False
    wraps_narrowed_integers: bool = False  # Otherwise they saturate.
    masked_softmax_is_nan: bool = True  # Over a row that is masked in full.
    infinite_sum_is_nan: bool = True  # Of float32 values, one of which is infinite.
    native_int64: bool = False  # What `--native-int64=default` means.
    downcasts_integers: bool = True  # What `--implicit-integer-downcast=default` means.
    checks_kernel_lnc: bool = False

    # The runtime.
    nan_fails_execution: bool = True
    loads_tensors_over_4_gib: bool = False
    has_memory_stats: bool = False  # `nrt_get_vnc_memory_stats`.
    has_virtual_tensors: bool = True
    has_nrtpy: bool = False
    warns_of_async_execution: bool = False
    has_oom_log_switch: bool = False
    chooses_scratchpad_page_size: bool = False
    has_async_execution: bool = True  # `NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS` acts.
    most_replica_groups: int = 12
    has_variable_size_collectives: bool = False
    socket_timeout_seconds: int = 120

    # The tools.
    lists_core_placement: bool = False  # `neuron-ls` has core ids, CPU affinity and the NUMA node.
    has_neuron_explorer: bool = False
    has_neuron_profile: bool = True
    has_profile_analyze: bool = True
    has_tensorboard_plugin: bool = True
    tests_alltoallv: bool = False  # In `nccom-test`.
    prints_fractional_latencies: bool = False  # Likewise.
    has_health_nodes: bool = False  # In sysfs.
    has_moved_sysfs_nodes: bool = False

    # The frameworks.
    # Names and arguments, as `module.name` and `module.name(argument)`, each with what to write instead.
    new_names: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    removed_names: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    # These are still in their package, but AWS has ended its support of them.
    unsupported_names: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    warns_of_xm_calls: bool = False  # `xm.xla_device` and `xm.mark_step`.
    lowers_bitwise_shifts: bool = False  # Otherwise `bitwise_left_shift` and its twin run on the CPU.
    scatter_fallback_takes_cpu_operands: bool = True  # Where `scatter_reduce` runs on the CPU.
    masked_select_takes_cpu_input: bool = False
    refuses_spmd: bool = True  # AWS calls it unsupported up to PyTorch 2.8.
    nxd_layers_need_parallel_state: bool = True
    chunked_attention_has_kernel: bool = False  # In NxD Inference, as is the next.
    decodes_with_expert_parallelism: bool = False
    refuses_old_nki_in_kernels: bool = False  # A `neuronxcc.nki` name, inside a kernel of `nki`.
    partitions_with_shardy: bool = False

    @property
    def nrtpy(self) -> str | None:
        return self.runtime + MARK if self.has_nrtpy else None

    @property
    def full_name(self) -> str:
        """The name for reports and for child processes, such as `2.26` or `2.26.1`."""
        return self.name if self.patch is None else f"{self.name}.{self.patch}"


def _versions(**versions: str) -> dict[str, Any]:
    return {package: version + MARK for package, version in versions.items()}


_XM = "torch_xla.core.xla_model"
_PLACEMENT_CALLS = "multicore_context", "neuron_cores_context", "set_multicore", "set_neuron_cores"
_BUILDER_V2 = (
    *("ModelBuilder", "NxDModel", "NxDParallelState", "shard_checkpoint"),
    *("trace.model_builder.trace", "trace.model_builder.compile"),
)
_ATTENTION = "neuronx_distributed_inference.modules.attention.attention_base.NeuronAttentionBase"
_ATTENTION_ARGUMENTS = "qk_norm_placement", "rope_theta", "use_scaled_rope"
_NO_GPU = "Remove it: torch-xla no longer has a CUDA device."
_NO_SCALER = "Train in bf16, which needs no loss scaling."

# Each row has what differs from the row before it. A set or a mapping adds to the earlier one.
_CHANGES: tuple[dict[str, Any], ...] = (
    dict(
        name="2.25", date="2025-07-31", runtime="2.27.23.0", driver="2.23.9.0", tools="2.25.145.0",
        **_versions(
            neuronx_cc="2.20.9961.0", torch_neuronx="2.7.0.2.9.9357", libneuronxla="2.2.8201.0",
            nxd="0.14.18461", nxd_inference="0.5.9230", transformers_neuronx="0.13.1216",
            jax_neuronx="0.6.1.1.0", nxd_training="1.5.0",
        ),
        new_names={f"torch_neuronx.{x}": f"Use torch_neuronx.experimental.{x}." for x in _PLACEMENT_CALLS}
        | {f"neuronx_distributed.{x}": "Use neuronx_distributed.trace.ModelBuilder." for x in _BUILDER_V2}
        | {f"{_ATTENTION}({x})": "Pass rotary_emb, or norms of your own." for x in _ATTENTION_ARGUMENTS}
        | {"neuronx_distributed_inference.models.qwen3": "Port the model with NxD Inference's own classes."}
        | {"neuronx_distributed_inference.models.config.NeuronConfig(scratchpad_page_size)": "Leave it out."},
        nan_fails_execution=False, lists_core_placement=True, has_memory_stats=True,
        chunked_attention_has_kernel=True,
    ),
    dict(
        name="2.26", date="2025-09-18", runtime="2.28.23.0", driver="2.24.7.0", tools="2.26.14.0",
        **_versions(
            neuronx_cc="2.21.18209.0", torch_neuronx="2.8.0.2.10.13553", torch_xla="2.8.1",
            libneuronxla="2.2.12677.0", nxd="0.15.22404", nxd_inference="0.6.10598",
            transformers_neuronx="0.13.1315", jax_neuronx="0.6.2.1.0", nxd_training="1.6.0",
        ),
        support=_on((*_GEN2, "trn2"), "ended", "transformers-neuronx"),
        new_names={
            "neuronx_distributed.trace.ModelBuilder(compiler_flag_hook)": "Give the flags to `add`.",
            "torch_xla.sync(reset_scope)": "Use xm.mark_step(reset_scope=...).",
            "torch_xla.compile(max_different_graphs)": "Leave it out.",
            "torch_xla.backends": "Set the precision with the compiler's --auto-cast.",
            "torch_xla.experimental.scan.scan(is_fn_pure)": "Leave it out.",
            "torch_xla.experimental.scan_layers.scan_layers(is_layer_pure)": "Leave it out.",
        },
        removed_names={
            f"{_XM}.get_ordinal": "Use torch_xla.runtime.global_ordinal().",
            f"{_XM}.xrt_world_size": "Use torch_xla.runtime.world_size().",
            f"{_XM}.get_xla_supported_devices(devkind)": "Leave it out.",
            "torch_xla.runtime.xla_device": "Use torch_xla.device().",
            "torch_xla.compile(num_different_graphs_allowed)": "Leave it out.",
        },
        unsupported_names={
            f"torch_neuronx.experimental.{module}{x}": f"Use torch_neuronx.{x}."
            for x in _PLACEMENT_CALLS for module in ("", "placement.")
        },
        warns_of_xm_calls=True, lowers_bitwise_shifts=True, nxd_layers_need_parallel_state=False,
        decodes_with_expert_parallelism=True,
    ),
    dict(
        name="2.27", date="2025-12-19", runtime="2.29.40.0", driver="2.25.4.0", tools="2.27.33.0",
        **_versions(
            neuronx_cc="2.22.12471.0", torch_neuronx="2.9.0.2.11.19912", torch_xla="2.9.0", nki="0.1.0",
            libneuronxla="2.2.14584.0", nxd="0.16.25997", nxd_inference="0.7.14366", jax_neuronx="0.7.0.1.0",
            nxd_training="1.7.0",
        ),
        targets=("inf1", "inf2", "trn1", "trn1n", "trn2", "trn3"),
        support=_on(_INF1, "ended", "torch-neuron tensorflow-neuron mxnet-neuron")
        | _on(_GEN2 + _GEN3, "beta", "nki"),
        new_names={"neuronx_distributed.trace.functions": "Use neuronx_distributed.trace.model_builder."},
        removed_names={
            "torch_xla.amp.GradScaler": _NO_SCALER,
            "torch_xla.amp.grad_scaler": _NO_SCALER,
            "torch_xla.test.test_utils.skipIfCUDA": _NO_GPU,
            "torch_xla.core.xla_env_vars.GPU_NUM_DEVICES": _NO_GPU,
            "torch_xla.core.xla_env_vars.PJRT_GPU_ASYNC_CLIENT": _NO_GPU,
            "torch_xla.core.xla_env_vars.ZERO_COPY_ENABLED": _NO_GPU,
        },
        unsupported_names={
            f"neuronx_distributed.trace.{module}parallel_model_trace": "Use neuronx_distributed.ModelBuilder."
            for module in ("", "trace.")
        },
        pythons="3.10 to 3.12", default_cast="none", mixed_precision_accumulation=True,
        new_flags=frozenset({"--disable-mixed-precision-accumulation"}),
        has_error_codes=True, has_neuron_explorer=True, refuses_spmd=False,
        scatter_fallback_takes_cpu_operands=False, masked_select_takes_cpu_input=True,
    ),
    dict(
        name="2.28", date="2026-02-26", runtime="2.30.51.0", driver="2.26.5.0", tools="2.28.23.0",
        **_versions(
            neuronx_cc="2.23.6484.0", torch_neuronx="2.9.0.2.12.22436", nki="0.2.0",
            libneuronxla="2.2.15515.0", nxd="0.17.26814", nxd_inference="0.8.16251",
        ),
        loads_tensors_over_4_gib=True,
        tests_alltoallv=True, has_profile_analyze=False, has_tensorboard_plugin=False,
    ),
    dict(
        name="2.29", date="2026-04-09", runtime="2.31.24.0", driver="2.27.4.0", tools="2.29.18.0",
        **_versions(
            neuronx_cc="2.24.5133.0", torch_neuronx="2.9.0.2.13.24727", nki="0.3.0",
            libneuronxla="2.2.16408.0", nxd="0.18.27753", nxd_inference="0.9.17334",
        ),
        support=_on(_GEN2, "ended", "tensorflow-neuronx nki") | _on(_GEN2, "unconfirmed", "nxd-inference")
        | _on(_GEN3, "supported", "nki"),
        new_error_codes=frozenset({"EVRF056", "ESMP002"}), refuses_outputs_over_4_gib=False,
    ),
    dict(
        name="2.30", date="2026-05-21", runtime="2.32.31.0", driver="2.28.0.0", tools="2.30.10.0",
        **_versions(
            neuronx_cc="2.25.3371.0", torch_neuronx="2.9.0.2.14.27725", nki="0.4.0",
            libneuronxla="3.0.2891.0", nxd="0.19.28093", nxd_inference="0.10.17970", jax_neuronx="0.10.0.1.0",
        ),
        support=_on(_TRAINIUM, "ended", "xla-training") | _on(_TRAINIUM, "maintenance", "nxd-training")
        | _on(_GEN3, "maintenance", "nxd-inference"),
        pythons="3.11 to 3.13",
        adds_booleans_as_or=True, divides_integers_exactly=True, has_virtual_tensors=False,
        warns_of_async_execution=True,
        has_neuron_profile=False, refuses_old_nki_in_kernels=True, partitions_with_shardy=True,
    ),
    dict(
        name="2.31", date="2026-07-07", runtime="2.33.10.0", driver="2.29.0.0", tools="2.31.13.0",
        **_versions(
            neuronx_cc="2.26.6360.0", torch_neuronx="2.9.0.2.15.32035", nki="0.5.0",
            libneuronxla="3.0.3854.0", nxd="0.19.28492", nxd_inference="0.10.18399",
        ),
        support=_on(_GEN2, "maintenance", "xla-inference nxd-inference"),
        has_oom_log_switch=True, chooses_scratchpad_page_size=True, prints_fractional_latencies=True,
    ),
    dict(
        name="2.32", date="2026-08-17", runtime="2.34.10.0", driver="2.30.2.0", tools="2.32.28.0",
        **_versions(neuronx_cc="2.27.5334.0", nki="0.6.0", libneuronxla="3.0.5356.0"),
        support=_on(_TRAINIUM, "ended", "nxd-training") | _on(_GEN3, "maintenance", "xla-inference"),
        new_flags=frozenset({"--native-int64", "--implicit-integer-downcast"}),
        new_error_codes=frozenset({"EVRF035", "EVRF060", "EVRF061", "EVRF062", "EVRF063", "EVRF064"}),
        compiles_complex64=True,
        has_async_execution=False, most_replica_groups=16, has_variable_size_collectives=True,
        has_nrtpy=True, has_health_nodes=True,
    ),
    dict(
        name="2.33", date="2026-10-19", runtime="2.35.30.0", driver="2.31.7.0", tools="2.33.38.0",
        **_versions(neuronx_cc="2.28.7631.0", native_torch_neuronx="2.13.3.0", nki="0.7.0"),
        support=_on(_GEN3, "beta", "native-torch"), default_instance="trn2.48xlarge",
        new_error_codes=frozenset({"EVRF066", "ENKI003"}), checks_kernel_lnc=True,
        wraps_narrowed_integers=True, masked_softmax_is_nan=False, infinite_sum_is_nan=False,
        socket_timeout_seconds=240, has_moved_sysfs_nodes=True,
    ),
    dict(
        name="2.34", date="2026-11-30", runtime="2.36.47.0", tools="2.34.58.0",
        **_versions(
            neuronx_cc="2.29.40821.0", native_torch_neuronx="2.13.3.1", nki="0.8.1", jax_neuronx="0.11.2.1.0"
        ),
        support=_on(_GEN3, "ended", "xla-inference nxd-inference"),
        new_flags=frozenset({"--activation-funcs-on-gpsimd"}),
        unconfirmed=frozenset({"native_int64", "downcasts_integers"}),
    ),
)  # fmt: skip

# A patch release behaves as its release does, and some of its packages have other versions.
_PATCHES: dict[str, dict[str, Any]] = {
    "2.24.1": _versions(nxd_training="1.4.1"),
    "2.26.1": _versions(neuronx_cc="2.21.33363.0", torch_neuronx="2.8.0.2.10.16998"),
    "2.27.1": _versions(nxd_inference="0.7.15063"),
    "2.28.1": {"driver": "2.26.10.0"},
    "2.29.1": _versions(neuronx_cc="2.24.8799.0", torch_neuronx="2.9.0.2.13.26312"),
    "2.31.1": {},
    "2.33.1": {},
    "2.34.0": _versions(nki="0.8.0"),  # The row has the versions of 2.34.1, which are the published ones.
    "2.34.1": {},
}


def _after(earlier: Release, changes: dict[str, Any]) -> Release:
    grown = {
        name: getattr(earlier, name) | more
        for name, more in changes.items()
        if isinstance(more, frozenset | dict)
    }
    # A row settles an unconfirmed field by stating it.
    grown["unconfirmed"] = earlier.unconfirmed.difference(changes) | changes.get("unconfirmed", frozenset())
    return replace(earlier, **{**changes, **grown})


RELEASES = {row.name: row for row in accumulate(_CHANGES, _after, initial=Release())}
FIRST, *_, LATEST = RELEASES.values()
# Every name that a user may give.
BY_NAME = {**RELEASES, "latest": LATEST} | {
    name: replace(RELEASES[name.rpartition(".")[0]], patch=int(name.rpartition(".")[2]), **changes)
    for name, changes in ({f"{name}.0": dict[str, Any]() for name in RELEASES} | _PATCHES).items()
}


def find(name: str) -> Release:
    """Return the release of a name such as `2.31`, `2.31.1` or `latest`."""
    if name not in BY_NAME:
        series = ".".join(name.split(".")[:2]) + "."
        near = " and ".join(known for known in BY_NAME if known.startswith(series))
        raise SettingError(
            f"Unknown Neuron release {name[:100]!r}",
            cause=f"localneuron follows {FIRST.name} to {LATEST.name}" + f", with {near}" * bool(near),
            fix=f"Name one of those, or latest, in --release or {settings.RELEASE.name}.",
        )
    return BY_NAME[name]


def named() -> Release | None:
    """The release that the user named, if any. Only such a one hides packages."""
    return find(name) if (name := settings.RELEASE.get()) else None


def selected() -> Release:
    """The release that `LOCALNEURON_RELEASE` names, or else the one that an import implied, or the first."""
    name = settings.RELEASE.get() or settings.IMPLIED_RELEASE.get()
    return find(name) if name else FIRST


def take_newest() -> None:
    """Put this process and its children on the newest release and its instance, where none is named."""
    if not settings.RELEASE.get():
        if settings.LAUNCHED.get() == "default" and instance_name() == FIRST.default_instance:
            os.environ[settings.INSTANCE.name] = LATEST.default_instance
        os.environ[settings.IMPLIED_RELEASE.name] = LATEST.name


def instance_name() -> str:
    """The instance type that `LOCALNEURON_INSTANCE` names, or else the selected release's default."""
    return settings.INSTANCE.get() or selected().default_instance


def require_target(release: Release, target: str, instance: str) -> None:
    """Raise unless the release has the chip of this instance type."""
    if target not in release.targets:
        first = next(row for row in RELEASES.values() if target in row.targets)
        default = "" if settings.RELEASE.get() else ", the default,"
        raise SettingError(
            f"Neuron {release.name}{default} does not run on {instance}",
            cause=f"the first release for {target} is {first.name}",
            fix=f"Name {first.name} or a later one, as in --release latest or "
            f"{settings.RELEASE.name}=latest.",
        )
