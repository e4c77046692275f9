"""The software stacks and their packages. A release's record says on which chips each stack runs."""

from typing import NamedTuple

from localneuron import settings
from localneuron.targets import releases
from localneuron.targets.chips import INF1
from localneuron.targets.instances import INSTANCE_TYPES
from localneuron.targets.releases import RELEASES, Release, State


class Stack(NamedTuple):
    title: str
    way_forward: str = ""  # For its users, once AWS has ended it.


_NATIVE = "native PyTorch, on Trn2 or Trn3 with release 2.33 or later"
_LEAVE_INF1 = "move to Inf2 with torch_neuronx.trace"
STACKS = {
    "xla-inference": Stack(
        "PyTorch/XLA inference",
        'move to native PyTorch: model.to("neuron"), eagerly or with torch.compile(backend="neuron")',
    ),
    "xla-training": Stack("PyTorch/XLA training", f"move to {_NATIVE}"),
    "nxd-inference": Stack(
        "NxD Inference",
        'serve with vLLM Neuron on Trn2 or Trn3, and trace there with torch.compile(backend="neuron")',
    ),
    "nxd-training": Stack("NxD Training", f"move to FSDP, DTensor or TorchTitan on {_NATIVE}"),
    "transformers-neuronx": Stack("transformers-neuronx", "move to NxD Inference or vLLM Neuron"),
    "native-torch": Stack("Native PyTorch"),
    "nki": Stack("Top-level NKI", "run the kernel on Trn2 or Trn3"),
    "jax": Stack("JAX"),
    "tensorflow-neuronx": Stack("tensorflow-neuronx", "port the model to PyTorch"),
    "torch-neuron": Stack("torch-neuron", _LEAVE_INF1),
    "tensorflow-neuron": Stack("tensorflow-neuron", f"port the model to PyTorch, and {_LEAVE_INF1}"),
    "mxnet-neuron": Stack("mxnet-neuron", f"port the model to PyTorch, and {_LEAVE_INF1}"),
}


class Support(NamedTuple):
    """Where a stack stands on one chip in one release."""

    stack: Stack
    state: State
    first: Release | None  # The first and the last release in which it runs on that chip.
    last: Release | None

    @property
    def runs(self) -> bool:
        return _runs(self.state)


def _runs(state: State) -> bool:
    return state not in ("ended", "absent")


def _state(stack: str, release: Release, target: str) -> State:
    return release.support.get((stack, target), "absent") if target in release.targets else "absent"


def support(stack: str, release: Release, target: str | None) -> Support:
    """Say where one of `STACKS` stands. `target` is an instance type's, and so None for Inf1."""
    target = target or INF1
    running = [row for row in RELEASES.values() if _runs(_state(stack, row, target))]
    first, last = (running[0], running[-1]) if running else (None, None)
    return Support(STACKS[stack], _state(stack, release, target), first, last)


def is_native(release: Release, target: str | None) -> bool:
    """Whether `torch_neuronx` is the native build there. AWS's two builds cannot share an environment."""
    return _runs(_state("native-torch", release, target or INF1))


def uses_native_torch() -> bool:
    """Whether this process's PyTorch stack is the native one. Only a named release makes it so."""
    release, instance = releases.named(), INSTANCE_TYPES.get(releases.instance_name())
    return bool(release and instance and is_native(release, instance.target))


class Package(NamedTuple):
    """One of AWS's packages that not every release has on every chip, or whose metadata libraries read."""

    distribution: str
    version: str  # The field of `Release`. Where that is None, the release lacks the package.
    stack: str = ""  # The package goes when this stack has ended.
    needs_xla: bool = False
    is_for_inf1: bool = False


# By import name.
PACKAGES = {
    "jax_neuronx": Package("jax-neuronx", "jax_neuronx"),
    "libneuronxla": Package("libneuronxla", "libneuronxla"),
    "mx_neuron": Package("mx-neuron", "mx_neuron", "mxnet-neuron", is_for_inf1=True),
    "neuronx_distributed": Package("neuronx-distributed", "nxd", "nxd-inference", needs_xla=True),
    "neuronx_distributed_inference": Package(
        "neuronx-distributed-inference", "nxd_inference", "nxd-inference", needs_xla=True
    ),
    "neuronx_distributed_training": Package(
        "neuronx-distributed-training", "nxd_training", "nxd-training", needs_xla=True
    ),
    "neuronxcc": Package("neuronx-cc", "neuronx_cc"),
    "nki": Package("nki", "nki"),
    "nrtpy": Package("nrtpy", "nrtpy"),
    "tensorflow_neuron": Package(
        "tensorflow-neuron", "tensorflow_neuron", "tensorflow-neuron", is_for_inf1=True
    ),
    "tensorflow_neuronx": Package("tensorflow-neuronx", "tensorflow_neuronx", "tensorflow-neuronx"),
    "torch_neuron": Package("torch-neuron", "torch_neuron", "torch-neuron", is_for_inf1=True),
    "torch_neuronx": Package("torch-neuronx", "torch_neuronx"),
    "torch_xla": Package("torch-xla", "torch_xla", "xla-inference", needs_xla=True),
    "transformers_neuronx": Package(
        "transformers-neuronx", "transformers_neuronx", "transformers-neuronx", needs_xla=True
    ),
}


class Absence(NamedTuple):
    """Why a stack or a package cannot be used."""

    text: str
    cause: str
    fix: str


def _name(release: Release) -> str:
    return f"--release {release.name} or {settings.RELEASE.name}={release.name}"


def end_of(stack: str, release: Release, target: str | None) -> Absence | None:
    """Say that AWS has ended the stack on this chip by this release, if it has.

    A stack that the chip never had can still compile for another, until it ends on its first chip.
    """
    if (stack, target or INF1) not in release.support:
        target = next((chip for name, chip in release.support if name == stack), target)
    found = support(stack, release, target)
    if found.state != "ended" or not found.last:
        return None
    # Beside native PyTorch, AWS only kept the packages of an earlier release.
    stay = [
        row for row in RELEASES.values() if support(stack, row, target).runs and not is_native(row, target)
    ][-1]
    return Absence(
        f"Neuron {release.name} does not support {found.stack.title} on {(target or INF1).title()}",
        f"AWS has ended it there, and the last release that has it is {found.last.name}",
        f"Stay on {stay.name} ({_name(stay)}), or {found.stack.way_forward}.",
    )


def absence_of(module: str, release: Release, target: str | None) -> Absence | None:
    """Say why the release has no such package on this chip, if it has none."""
    package = PACKAGES[module]
    if getattr(release, package.version) is None:
        first = next(row for row in RELEASES.values() if getattr(row, package.version))
        return Absence(
            f"Neuron {release.name} has no package {module}",
            f"the first release that has it is {first.name}",
            f"Name that or a later one, as in {_name(first)}.",
        )
    if package.stack and (ended := end_of(package.stack, release, target)):
        return ended
    if package.needs_xla and is_native(release, target):
        last = [row for row in RELEASES.values() if not is_native(row, target)][-1]
        return Absence(
            f"Neuron {release.name} on {(target or INF1).title()} is native PyTorch, which has no {module}",
            f"AWS keeps PyTorch/XLA in another environment, with the packages of {last.name}",
            f"Stay on {last.name} ({_name(last)}), or {STACKS[package.stack].way_forward}.",
        )
    return None


def version_of(module: str, release: Release, target: str | None) -> str:
    """The version of a package that the release has on this chip."""
    is_native_build = module == "torch_neuronx" and is_native(release, target)
    return getattr(release, "native_torch_neuronx" if is_native_build else PACKAGES[module].version)
