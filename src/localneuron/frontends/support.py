"""Tell a program's user where the stack that it uses stands, in the release that they named."""

from localneuron import differences
from localneuron.targets import releases, stacks
from localneuron.targets.instances import INSTANCE_TYPES

_ENDED = differences.Ended(
    "A stack that AWS has ended on the chip in the named release. The finding gives the last release that "
    "has it, and the way forward. Where AWS's pages disagree, it is a warning.",
    "manual",
)
_MAINTAINED = differences.Deprecated("A stack that gets only critical fixes in the named release.", "manual")


def note_use(stack: str) -> None:
    """Call when a program starts to use one of `stacks.STACKS`."""
    release, instance = releases.named(), INSTANCE_TYPES.get(releases.instance_name())
    if not release or not instance:
        return
    found = stacks.support(stack, release, instance.target)
    subject = f"{found.stack.title} on {instance.chip.name}"
    if end := stacks.end_of(stack, release, instance.target):
        _ENDED.report(end.text, cause=end.cause, fix=end.fix)
    elif found.state == "unconfirmed":
        _ENDED.report(
            f"Neuron {release.name} may not support {subject}",
            cause="unconfirmed: its release notes end it there, but later announcements list it as "
            "maintained",
            fix="Take a release that has it: `localneuron compatibility` lists them.",
            is_certain=False,
        )
    elif found.state == "maintenance":
        _MAINTAINED.note(
            f"{subject} is in maintenance",
            cause="AWS gives it only critical fixes",
            fix=f"Plan to {found.stack.way_forward}.",
        )
