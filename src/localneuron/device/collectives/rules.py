"""Which sets of cores an instance can run collectives on."""

from collections.abc import Sequence

from localneuron import differences, settings
from localneuron.device.collectives.calls import spans
from localneuron.device.instance import Instance
from localneuron.targets import releases, stacks
from localneuron.targets.instances import Topology

_DEVICES_IN_TORUS = (1, 4, 16)

_REFUSED = differences.Refusal(
    "The first collective refuses a number of workers, or a first core, that the manual does not list for "
    "the instance, and several nodes without EFA. The wording is ours.",
    "manual",
)
_DOUBTED = differences.PossibleRefusal(
    "The manual gives no numbers of workers for Trn3, for `trn2.3xlarge`, for Trn2 with a logical core size "
    "of 1, or for a node that is not full in a job of several.",
    "manual",
)
differences.Matched(
    "Trn3, and Trn2 from 2.30, take any power of two of workers, as vLLM starts them. Another number only "
    "warns. The manual's shorter list is that of PyTorch/XLA's training.",
    "public client",
)


def _follows_manual(instance: Instance) -> bool:
    """Whether the manual's numbers of workers still hold for this chip, in the selected release."""
    training = stacks.support("xla-training", releases.selected(), instance.chip.targets[0])
    is_switched = instance.type.topology is Topology.SWITCH
    return instance.chip.has_documented_layouts or (training.runs and not is_switched)


def legal_counts(instance: Instance) -> list[int]:
    """Return the numbers of workers that one instance supports."""
    here, per_device = instance.type, instance.cores_per_device
    if not _follows_manual(instance):
        return [2**power for power in range((here.devices * per_device).bit_length())]
    devices = _DEVICES_IN_TORUS if here.topology is Topology.TORUS else range(1, here.devices + 1)
    return [1, *(count * per_device for count in devices)]


def check(
    instance: Instance, cores: Sequence[int], world_size: int, option: str = "--nproc_per_node"
) -> None:
    """Refuse an unsupported set of cores. `option` is the launcher's flag for the number of workers."""
    here, counts, first = instance.type, legal_counts(instance), min(cores)
    step = len(cores) if here.topology is Topology.TORUS else min(len(cores), instance.cores_per_device)
    if len(cores) not in counts:
        listed = ", ".join(map(str, counts))
        _refuse(
            instance,
            f"Collective communication among {len(cores)} workers is not supported on {here.name}",
            cause=f"one {here.name} takes these numbers of workers: {listed}",
            fix=f"Set {option} to one of them, or choose another {settings.INSTANCE.name}.",
            # The manual gives `nccom-test -r 2` as the first check of any instance.
            is_sure=(option, world_size) != ("--nworkers", 2),
        )
    elif first % step or sorted(cores) != list(range(first, first + len(cores))):
        _refuse(
            instance,
            f"Collective communication is not supported on NeuronCores {spans(cores)} of {here.name}",
            cause=f"{len(cores)} workers need consecutive cores, from a multiple of {step}",
            fix=f"Set {settings.RT_VISIBLE_CORES.name} to a range such as 0-{len(cores) - 1}.",
        )
    if len(cores) < world_size and not here.joins_other_instances:
        cause = "it has no EFA, so its ranks cannot reach those of another instance"
        _refuse(
            instance,
            f"A job of several nodes is not supported on {here.name}",
            cause=cause,
            fix="Use a 16-device size.",
        )
    elif len(cores) < min(world_size, counts[-1]):
        _DOUBTED.warn(
            f"This node has {len(cores)} of the {counts[-1]} workers that a {here.name} takes",
            cause="on the device, a job of several nodes may have to use every core of each",
            fix=f"Use {counts[-1]} workers on each node there.",
        )


def _refuse(instance: Instance, text: str, cause: str, fix: str, is_sure: bool = True) -> None:
    here = instance.type
    # The manual gives Trn2's counts only for the full size with its default logical cores.
    is_documented = here.chip.has_documented_layouts or (
        here.topology is Topology.TORUS and instance.lnc_size == here.chip.lnc_sizes[0]
    )
    if not (is_sure and is_documented and _follows_manual(instance)):
        _DOUBTED.warn(text, cause=cause, fix=fix)
    elif settings.ANY_WORLD_SIZE.get():
        _REFUSED.tolerate(text, cause=cause, fix=fix)
    else:
        _REFUSED.refuse(text, cause=cause, fix=f"{fix} {settings.ANY_WORLD_SIZE.name}=1 runs it even so.")
