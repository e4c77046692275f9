"""`neuron-monitor-k8s-info.py`: add to each report the pods that the kubelet has given cores and devices."""

import argparse
import json
import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from localneuron.cli.command import run_command
from localneuron.cli.neuron_monitor import samples
from localneuron.cli.neuron_monitor.samples import Table
from localneuron.errors import HostError, InputError
from localneuron.files import write_text
from localneuron.graph import wire
from localneuron.simulations import current_simulation

NAME, KEY = "neuron-monitor-k8s-info.py", "neuron_k8s_info"
_CORES, _DEVICES = "neuroncores_k8s_info", "neurondevices_k8s_info"
_RESOURCES = {
    b"aws.amazon.com/neuroncore": _CORES,
    b"aws.amazon.com/neuron": _DEVICES,
    b"aws.amazon.com/neurondevice": _DEVICES,
}
_TIMEOUT_SECONDS = 60


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=NAME, description="Add pods' names to neuron-monitor's stream.")
    parser.add_argument("--period", type=float, default=15, help="seconds between look-ups (default: 15)")
    parser.add_argument(
        "--socket", default="/var/lib/kubelet/pod-resources/kubelet.sock", help="default: %(default)s"
    )
    args = parser.parse_args(argv)
    return run_command(lambda: _run(args))


def _shared_pods_file() -> Path:
    """Return the file through which an exporter that comes earlier in the pipe learns of the pods."""
    return Path(current_simulation().core_table.folder, "pods.json")


def pods_by_core(report: Table) -> Table:
    with suppress(OSError, ValueError, TypeError, LookupError, AttributeError):
        pods = (report.get(KEY) or json.loads(_shared_pods_file().read_text()))[_CORES]
        return {
            core: {
                **{key: pod[key] for key in ("pod_name", "namespace")},
                "container_name": list(map(str, pod["container_name"])),
            }
            for core, pod in pods.items()
        }
    return {}


def _text(values: list[bytes]) -> str:
    return b"".join(values).decode(errors="replace")


def _parse(response: bytes, cores_per_device: int) -> Table:
    """Parse a ListPodResourcesResponse of the kubelet's v1 API."""
    info: Table = {_CORES: {}, _DEVICES: {}}
    for pod in map(wire.strings, wire.strings(response)[1]):
        for container in map(wire.strings, pod[3]):
            for devices in map(wire.strings, container[2]):
                kind = _RESOURCES.get(b"".join(devices[1]))
                places = [(kind, int(index)) for index in devices[2]] if kind else []
                for _, device in places[:] if kind == _DEVICES else ():
                    places += [(_CORES, device * cores_per_device + nc) for nc in range(cores_per_device)]
                for table, index in places:
                    fresh = {"pod_name": _text(pod[1]), "namespace": _text(pod[2]), "container_name": []}
                    info[table].setdefault(str(index), fresh)["container_name"].append(_text(container[1]))
    return info


def _look_up(socket: str, cores_per_device: int) -> Table:
    try:
        import grpc
    except ImportError:
        fix = "pip install 'localneuron[kubernetes]'"
        raise HostError(f"{NAME} needs grpcio", cause="it is not installed", fix=fix) from None
    try:
        with grpc.insecure_channel(f"unix:{socket}", [("grpc.default_authority", "localhost")]) as channel:
            response = channel.unary_unary("/v1.PodResourcesLister/List")(b"", timeout=_TIMEOUT_SECONDS)
        return _parse(response, cores_per_device) | {"error": ""}
    except (grpc.RpcError, ValueError) as error:
        reason = error.code().name if isinstance(error, grpc.RpcError) else error
        return {_CORES: {}, _DEVICES: {}, "error": f"Cannot list the pods at {socket}: {reason}"}


def _run(args: argparse.Namespace) -> int:
    if not 0 < args.period < math.inf:
        raise InputError("Invalid --period", cause=f"{args.period} is not a number of seconds above 0")
    info: Table = {}
    last = time.monotonic()
    for report in samples.read_reports(NAME):
        if (now := time.monotonic()) - last >= args.period or not info:
            per_device = report["neuron_hardware_info"].get("neuroncore_per_device_count", 0)
            info, last = {"period": now - last, **_look_up(args.socket, per_device)}, now
            write_text(_shared_pods_file(), json.dumps(info))
        print(json.dumps(report | {KEY: info}, separators=(",", ":")), flush=True)
    return 0
