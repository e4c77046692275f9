"""Find ranks that should hold one model, and do not: their gradients or their first weights differ."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from localneuron.analysis.check.finding import ERROR, WARNING, Finding, located
from localneuron.analysis.check.jobs import Job, Rank, connected, jobs_of
from localneuron.analysis.check.run import Run
from localneuron.analysis.units import counted
from localneuron.device.collectives.observed import RECEIVE, SEND
from localneuron.observe.journal.entries import Entry

KIND = "replicas"
_MOST_METRICS = 8  # Elements of a tensor that holds a loss, a count or a flag.
_NAMED = 3
# Stages and experts hold different weights of one shape, which one seed makes equal at first.
_BETWEEN_PARTS = SEND, RECEIVE, "collective_permute", "all_to_all"


@dataclass
class _Copy:
    """One rank's optimizer, with its weights."""

    rank: Rank
    entry: Entry

    @cached_property
    def shapes(self) -> set[tuple[int, ...]]:
        return set(map(tuple, self.entry["shapes"]))

    @cached_property
    def _sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.entry["shapes"]]

    @cached_property
    def samples(self) -> dict[int, list[str | None]]:
        """By step, a fingerprint of each weight. It is None if unknown, and empty for a constant."""
        own = (x for x in self.rank.entries("weights") if x["optimizer"] == self.entry["number"])
        return {entry["step"]: entry["fingerprints"] for entry in own}

    def is_in_each_step(self, call: Entry) -> bool:
        return call["count"] >= max(self.entry["count"] - 1, min(self.entry["count"], 2))

    def _may_hold_state(self, call: Entry, shape: list[int]) -> bool:
        """Whether a tensor may hold gradients or weights: whole, in a bucket, or compressed."""
        if (size := math.prod(shape)) > _MOST_METRICS and self.is_in_each_step(call):
            return True
        is_bucket = len(shape) == 1 and size >= max(self._sizes)
        is_weight = size in self._sizes and (tuple(shape) in self.shapes or len(shape) == 1)
        return call["is_float"] and (is_bucket or (is_weight and size > 1))

    @cached_property
    def sums_for_others(self) -> list[Entry]:
        """The all-reduces that serve another optimizer of this rank and not this one, as in half of a GAN."""
        sums = [x for x in self.rank.exchanges if x["operator"] == "all_reduce" and not x["is_early"]]
        summed = {tuple(shape) for call in sums for shape in call["shapes"]}
        optimizers = ({*map(tuple, x.get("shapes", ()))} for x in self.rank.entries("optimizer"))
        served = set() if self.shapes <= summed else {x for own in optimizers if own <= summed for x in own}
        return [call for call in sums if served.issuperset(map(tuple, call["shapes"]))]

    @cached_property
    def state_exchanges(self) -> list[Entry]:
        others = set(map(id, self.sums_for_others))
        late = (call for call in self.rank.exchanges if not call["is_early"] and id(call) not in others)
        return [call for call in late if any(self._may_hold_state(call, x) for x in call["shapes"])]

    def is_covered_by(self, shapes: set[tuple[int, ...]]) -> bool:
        return self.shapes <= shapes or (sum(self._sizes),) in shapes

    def sums_gradients_with(self, other: int) -> bool:
        sums = (x for x in self.state_exchanges if x["operator"] == "all_reduce" and other in x["ranks"])
        return self.is_covered_by({tuple(shape) for call in sums for shape in call["shapes"]})

    @property
    def may_sum_on_host(self) -> bool:
        """Whether it uploads as much as its weights, as it does with BytePS, gloo or a checkpoint."""
        uploads = list(self.rank.entries("upload"))
        in_buckets = sum(x["shape"][0] * x["count"] for x in uploads if len(x["shape"]) == 1)
        is_enough = in_buckets >= sum(self._sizes) * max(self.entry["count"] - 1, 1)
        return is_enough or self.is_covered_by({tuple(entry["shape"]) for entry in uploads})

    @property
    def may_fit_samples(self) -> bool:
        """Whether it may serve one batch alone, as in an adversarial attack or in test-time adaptation."""
        alike = (x for x in self.rank.entries("optimizer") if x.get("shapes") == self.entry["shapes"])
        return not self.entry["is_model"] or sum(x["source"] == self.entry["source"] for x in alike) > 1

    @property
    def sign_of_data_parallelism(self) -> str:
        if self.entry["has_sampler"]:
            return "A DistributedSampler gives each rank a part of the data"
        early = {tuple(shape) for call in self.rank.exchanges if call["is_early"] for shape in call["shapes"]}
        if self.is_covered_by(early):
            return "The ranks share their first weights"
        if any(
            call["operator"] == "all_reduce" and self.is_in_each_step(call) for call in self.rank.exchanges
        ):
            return "The ranks combine a value such as the loss in each step"
        return ""


@dataclass
class _Pair:
    first: _Copy
    second: _Copy

    def __str__(self) -> str:
        return f"ranks {self.first.rank.number} and {self.second.rank.number}"

    def _compare(self, step: int, is_equal: bool) -> set[int]:
        marks = zip(self.first.samples.get(step, ()), self.second.samples.get(step, ()), strict=False)
        return {index for index, (x, y) in enumerate(marks) if x and y and (x == y) is is_equal}

    def at_first(self, is_equal: bool) -> set[int]:
        return self._compare(1, is_equal)

    def at_last(self, is_equal: bool) -> set[int]:
        return self._compare(max([2, *self.first.samples.keys() & self.second.samples.keys()]), is_equal)

    def finding(self, severity: str, title: str, cause: str, fix: str) -> Finding:
        return Finding(KIND, severity, title, cause, fix, located(self.first.entry["source"]))


def _never_summed(pair: _Pair) -> Finding | None:
    copy, has_drifted = pair.first, bool(pair.at_last(is_equal=False))
    sign, began_apart = copy.sign_of_data_parallelism, bool(pair.at_first(is_equal=False))
    if (copy.may_sum_on_host and not has_drifted) or (began_apart and not sign):
        return None
    is_apart = has_drifted or not pair.at_last(is_equal=True)  # A dry run cannot tell.
    is_meant = copy.entry["has_sampler"] or (sign and not began_apart)
    # Beside a model that is summed, a head may be meant to be each rank's own.
    is_doubtful = (
        copy.may_sum_on_host or copy.may_fit_samples or copy.sums_for_others or copy.entry["count"] == 1
    )
    is_certain = is_meant and is_apart and not is_doubtful
    cause = (
        f"{pair} train the same model for {counted(copy.entry['count'], 'step')}, and no collective between "
        f"them carries its gradients or weights{', so their weights drift apart' * has_drifted}. "
        f"{sign or 'That is right only if they are meant to learn separately'}"
    )
    return pair.finding(
        ERROR if is_certain else WARNING,
        "The gradients are never summed across ranks",
        cause,
        copy.entry["fix"],
    )


def _partly_summed(pair: _Pair, is_one_batch: bool) -> Finding | None:
    apart, copies = pair.at_last(is_equal=False), set(pair.first.entry["copies"] if is_one_batch else ())
    # Under local SGD all weights drift between two averages, and so do shards that one seed made equal.
    has_others = pair.at_last(is_equal=True) or pair.at_first(is_equal=False)
    began_equal = copies - pair.at_first(is_equal=False) or (
        pair.at_first(is_equal=True) if has_others else ()
    )
    drifted = sorted(apart.intersection(began_equal))
    if not drifted or any(x["operator"] in _BETWEEN_PARTS for x in pair.first.rank.exchanges):
        return None
    names = ", ".join(pair.first.entry["names"][index] for index in drifted[:_NAMED])
    return pair.finding(
        WARNING,
        "Some weights drift apart across ranks",
        f"{counted(len(drifted), 'weight')} began equal on {pair} and no longer "
        f"{'is' if len(drifted) == 1 else 'are'}: {names}{' and others' * (len(drifted) > _NAMED)}",
        "If they are copies of one weight, all-reduce their gradients before the optimizer's step. If they "
        "are shards, give each rank its own seed.",
    )


def _never_equal(pair: _Pair) -> Finding | None:
    if not pair.at_last(is_equal=False) or pair.at_first(is_equal=True) or not pair.at_first(is_equal=False):
        return None
    if not pair.first.sums_gradients_with(pair.second.rank.number):
        return None
    if not any(map(pair.first.is_in_each_step, pair.first.state_exchanges)) or pair.at_last(is_equal=True):
        return None
    return pair.finding(
        WARNING,
        "The ranks begin with different weights",
        f"{pair} sum their gradients, but each applies them to a different model",
        "Set one seed on all ranks before building the model, or broadcast rank 0's weights, as "
        "xm.broadcast_master_param(model) does.",
    )


def _findings_in(job: Job, copies: list[_Copy]) -> Iterator[Finding | None]:
    groups = {tuple(call["ranks"]) for copy in copies for call in copy.state_exchanges}
    for place, first in enumerate(copies):
        # The chain between two ranks may lead through one that was not seen.
        is_unseen = groups and len(job.ranks) < job.size
        linked = set(job.ranks) if is_unseen else connected(first.rank.number, groups)
        team = job.sharing_a_batch(first.rank.number)
        for pair in (_Pair(first, second) for second in copies[place + 1 :]):
            if (other := pair.second.rank.number) not in linked | team:
                yield _never_summed(pair)
            else:
                yield _partly_summed(pair, other in team) or (None if other in team else _never_equal(pair))


def findings_of(run: Run) -> Iterator[Finding]:
    for job in jobs_of(run):
        ranks = (rank for _, rank in sorted(job.ranks.items()))
        copies = [
            _Copy(rank, entry) for rank in ranks for entry in rank.entries("optimizer") if "shapes" in entry
        ]

        # Ranks with other weights hold other parts of a model, and those with other options are a sweep.
        def kind(copy: _Copy) -> str:
            return repr([copy.entry[key] for key in ("number", "names", "shapes", "options")])

        for _, alike in itertools.groupby(sorted(copies, key=kind), kind):
            yield from filter(None, _findings_in(job, list(alike)))
