"""`torch.profiler` on the `neuron` device: its configuration, and the session that `neuron-explorer` reads.

`install` runs inside `import torch`, so this module stays light.
"""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from datetime import datetime
from enum import Enum
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity

from localneuron import differences, interfaces, settings
from localneuron.errors import DeviceValueError, InputError, Source
from localneuron.frontends.torch.native import backend, memory, profile_events, runtime
from localneuron.frontends.torch.native.profile_events import Launch
from localneuron.observe.profiles.profiler import Profiler
from localneuron.settings import torch_compile
from localneuron.settings.declare import index_ranges

differences.Harmless(
    "`torch.profiler` shows predicted times for the `neuron` device, and this host's own for the CPU. Only "
    "compiled graphs and NKI kernels get a device profile by engine."
)

_C: Any = torch._C
_TRANSFERS = {"upload": "nrt_tensor_write", "download": "nrt_tensor_read"}


class ProfileMode(Enum):
    DEVICE = "device"
    RUNTIME = "runtime"
    CPU_UTIL = "cpu_util"
    HOST_MEMORY = "host_memory"


class NeuronConfig(_C._profiler._ExperimentalConfig):
    """What to capture of the device, as the `experimental_config` of `torch.profiler.profile`.

    Device times are always matched to their operators here, and NEFFs come from memory. So the last
    three arguments change nothing.
    """

    def __init__(
        self,
        modes: Sequence[ProfileMode] | None = None,
        max_events_per_nc: int | None = None,
        capture_enabled_for_nc: str | None = None,
        profile_output_dir: str | os.PathLike[str] | None = None,
        correlate_device_time: bool = False,
        precache_node_info: bool = True,
        neff_cache_dir: str | None = None,
    ) -> None:
        super().__init__()
        self.modes = [ProfileMode.DEVICE, ProfileMode.RUNTIME] if modes is None else list(modes)
        if not self.modes:
            raise ValueError("At least one ProfileMode must be specified")
        for mode in self.modes:
            if not isinstance(mode, ProfileMode):
                raise TypeError(f"Expected ProfileMode, got {type(mode).__name__}: {mode}")
        if max_events_per_nc is not None and max_events_per_nc < 1:
            raise ValueError(f"max_events_per_nc must be above 0, and is {max_events_per_nc}")
        self.max_events_per_nc, self.profile_output_dir = max_events_per_nc, profile_output_dir
        self.cores = None if capture_enabled_for_nc is None else index_ranges(str(capture_enabled_for_nc))
        self.session_dir: Path | None = None  # Of the latest session.

    def get_session_dir(self) -> str:
        if self.session_dir is None:
            cause = "no profile with ProfilerActivity.PrivateUse1 has started with this configuration"
            raise InputError("There is no profiling session", cause=cause)
        return str(self.session_dir)


class NeuronProfiler:
    """Writes PyTorch's own files into the folder of a configuration's session."""

    def __init__(self, config: NeuronConfig) -> None:
        if config.profile_output_dir is None:
            raise DeviceValueError("profile_output_dir must be set on the NeuronConfig")
        self._config = config

    def export_trace(self, prof: Any, filename: str = "trace.json") -> None:
        prof.export_chrome_trace(os.path.join(self._config.get_session_dir(), filename))

    def export_snapshot(self, filename: str = "memory_snapshot.pickle") -> None:
        memory._dump_snapshot(os.path.join(self._config.get_session_dir(), filename))


def _default_config() -> NeuronConfig | None:
    is_chosen = any(settings.RANK.get() in ranks for ranks in torch_compile.PROFILE_RANKS.get())
    if not is_chosen or not torch_compile.PROFILE_BY_DEFAULT.get():
        return None
    config = NeuronConfig(
        list(map(ProfileMode, torch_compile.PROFILE_MODES.get())), torch_compile.PROFILE_MAX_EVENTS.get()
    )
    config.cores = torch_compile.PROFILE_CORES.get()
    return config


class _Capture(ExitStack):
    """One session. Graphs reach it through the simulation's events, and eager operators from here."""

    def __init__(self, config: NeuronConfig) -> None:
        super().__init__()
        state, modes = runtime.current(), config.modes
        profiler = state.simulation.events.observer(Profiler)
        self.launches: list[Launch] = []
        self._session = profiler.start(
            state.simulation.instance,
            config.profile_output_dir or torch_compile.PROFILE_OUTPUT_DIR.get(),
            system=modes != [ProfileMode.DEVICE],
            device=ProfileMode.DEVICE in modes,
            subfolder=datetime.now().strftime("%Y%m%d%H%M%S%f"),
            cores=config.cores,
            events_per_core=config.max_events_per_nc,
            samples_cpu=ProfileMode.CPU_UTIL in modes,
            samples_memory=ProfileMode.HOST_MEMORY in modes,
        )
        config.session_dir = self._session.folder
        self.callback(profiler.stop, self._session)
        self.enter_context(state.watching(self._launched))

    def _launched(self, plan: runtime.Plan, source: Source | None) -> None:
        work, core, now = plan.work, plan.core.id, time.time_ns()
        seconds = work.cost.device_seconds or work.cost.total_seconds
        profile_events.mark(len(self.launches))
        self.launches.append(Launch(work, plan.device, seconds))
        if work.kind in _TRANSFERS:
            self._session.note(_TRANSFERS[work.kind], now, core, size=work.nbytes)
        elif work.kind in ("execution", "collective"):
            nanoseconds = round(seconds * 1e9)
            self._session.note(
                "nrt_execute",
                now,
                core,
                model_name=f"{work.name}({work.operands})",
                model_id="0",
                flop_count=round(work.cost.flops),
                status="NRT_SUCCESS",
                predicted_ns=nanoseconds,
                predicted_collectives_ns=nanoseconds if work.kind == "collective" else 0,
            )


class profile(torch.autograd.profiler.profile):
    """Stands in for PyTorch's class, which gets a device's activity only from a plug-in written in C++."""

    _capture: _Capture | None = None
    _launches: Sequence[Launch] = ()

    def __init__(self, enabled: bool = True, **options: Any) -> None:
        is_for_device = options.get("use_device") == backend.NAME
        on_cpu: dict[str, Any] = {"use_device": None, "use_cpu": True} if is_for_device else {}
        super().__init__(enabled, **options | on_cpu)
        self.use_device = backend.NAME if is_for_device else getattr(self, "use_device", None)

    def _start_trace(self) -> None:
        if self.use_device == backend.NAME:
            given = self.experimental_config
            config = given if isinstance(given, NeuronConfig) else _default_config()
            self._capture = None if config is None else _Capture(config)
            self._launches = self._capture.launches if self._capture else ()
        super()._start_trace()

    def __exit__(self, *failure: Any) -> Any:
        with self._capture or ExitStack():
            return super().__exit__(*failure)

    def _parse_kineto_results(self, *args: Any, **kwargs: Any) -> Any:
        events = super()._parse_kineto_results(*args, **kwargs)
        return profile_events.with_device_events(events, self._launches) if self._launches else events

    def export_chrome_trace(self, path: Any, *args: Any, **kwargs: Any) -> None:
        super().export_chrome_trace(path, *args, **kwargs)
        if self._launches:
            profile_events.add_to_chrome_trace(path, self._launches)


def install() -> None:
    interfaces.require(["torch.autograd.profiler.profile._parse_kineto_results"])
    supported = torch.autograd._supported_activities
    vars(torch.autograd.profiler)["profile"] = profile
    vars(torch.autograd)["_supported_activities"] = lambda: supported() | {ProfilerActivity.PrivateUse1}
