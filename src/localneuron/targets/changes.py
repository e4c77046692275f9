"""The changes between releases that a program meets without asking, and how to get the old behaviour."""

from typing import Any, NamedTuple

from localneuron.targets.releases import RELEASES, Release


class Change(NamedTuple):
    field: str  # Of `Release`.
    title: str
    words: dict[Any, str]  # What each value of the field means. Others stand for themselves.
    affects: str
    restores: dict[Any, str]  # By the value to get back. Without one, nothing restores it.
    flag: str = ""  # Starts the entry of a graph's compiler flags that shows which value it got.

    def meaning(self, release: Release) -> str:
        value = getattr(release, self.field)
        return self.words.get(value, str(value))

    def way_back(self, release: Release) -> str:
        value = getattr(release, self.field)
        return self.restores.get(value, "")

    def came_in(self, one: Release, other: Release) -> Release:
        """The later of the two releases' values first appeared in this release."""
        value = getattr(max(one, other, key=lambda row: row.date), self.field)
        return next(row for row in RELEASES.values() if getattr(row, self.field) == value)


_ON = {True: "on", False: "off"}

CHANGES = (
    Change(
        "default_instance",
        "localneuron's default instance",
        {},
        "every figure, and which stacks run",
        {row.default_instance: f"--instance {row.default_instance}" for row in RELEASES.values()},
    ),
    Change(
        "default_cast",
        "The compiler's --auto-cast",
        {"matmult": "matmult (fp32 matmuls run in bf16)", "none": "none (they run in fp32)"},
        "the accuracy, memory and time of fp32 models",
        {cast: f"the compiler flag --auto-cast={cast}" for cast in ("matmult", "none")},
        "--auto-cast=",
    ),
    Change(
        "mixed_precision_accumulation",
        "Mixed-precision accumulation",
        _ON,
        "the accuracy of long sums in bf16 and fp16",
        {
            False: "the compiler flag --disable-mixed-precision-accumulation",
            True: "the compiler flag --enable-mixed-precision-accumulation",
        },
        "--enable-mixed-precision-accumulation",
    ),
    Change("pythons", "The Python versions of the compiler", {}, "the environment on the instance", {}),
    Change(
        "nan_fails_execution",
        "A NaN in a result",
        {True: "fails the execution", False: "is returned"},
        "programs that rely on that error to stop",
        {True: "NEURON_FAIL_ON_NAN=1"},
    ),
    Change(
        "adds_booleans_as_or",
        "The sum of two boolean tensors",
        {True: "is a logical OR", False: "is not a logical OR"},
        "programs that add masks",
        {},
    ),
    Change(
        "divides_integers_exactly",
        "Integer division",
        {True: "is exact", False: "may be off by one"},
        "programs that divide large integers",
        {},
    ),
    Change(
        "has_async_execution",
        "NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS",
        {True: "acts", False: "only warns"},
        "the speed of programs that set it",
        {},
    ),
    Change(
        "wraps_narrowed_integers",
        "A cast to a narrower integer",
        {True: "wraps (300 to int8 is 44)", False: "saturates (300 to int8 is 127)"},
        "casts of values that do not fit",
        {False: "a clamp before the cast"},
    ),
    Change(
        "masked_softmax_is_nan",
        "Softmax over a fully masked row",
        {True: "may give NaN", False: "gives no NaN from its initial values"},
        "attention over padding",
        {},
    ),
    Change(
        "infinite_sum_is_nan",
        "An fp32 sum that holds an infinity",
        {True: "is NaN", False: "is infinite"},
        "checks for overflow",
        {},
    ),
    Change(
        "checks_kernel_lnc",
        "The check that a kernel's LNC is the compiler's",
        _ON,
        "NKI kernels on Trn2 and Trn3",
        {False: "NEURON_ENFORCE_NKI_LNC_CONSISTENCY=0"},
    ),
    Change(
        "socket_timeout_seconds",
        "NEURON_CCOM_SOCK_TIMEOUT",
        {},
        "how long ranks wait for each other at the start",
        {
            x.socket_timeout_seconds: f"NEURON_CCOM_SOCK_TIMEOUT={x.socket_timeout_seconds}"
            for x in RELEASES.values()
        },
    ),
    Change(
        "partitions_with_shardy",
        "JAX's partitioner",
        {True: "Shardy", False: "GSPMD"},
        "sharded JAX programs",
        {False: "JAX_USE_SHARDY_PARTITIONER=0"},
    ),
    Change(
        "native_int64",
        "The compiler's --native-int64",
        {True: "enabled", False: "disabled"},
        "int64 arithmetic on Trn2 and Trn3",
        {False: "the compiler flag --native-int64=disabled"},
    ),
    Change(
        "downcasts_integers",
        "The compiler's --implicit-integer-downcast",
        {True: "all", False: "none"},
        "matmuls, scatters, powers and collectives of integers, which would be refused",
        {True: "the compiler flag --implicit-integer-downcast=all"},
    ),
)


def between(old: Release, new: Release) -> list[Change]:
    """The changes from one release to another, with those that AWS announced and we could not confirm."""
    unconfirmed = new.unconfirmed - old.unconfirmed
    return [x for x in CHANGES if getattr(old, x.field) != getattr(new, x.field) or x.field in unconfirmed]
