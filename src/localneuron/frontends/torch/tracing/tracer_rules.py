"""The inputs and outputs that `torch.jit.trace` accepts. Both real `trace` functions end by calling it."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from localneuron import differences
from localneuron.frontends.torch.tracing import structure
from localneuron.frontends.torch.tracing.modules import owners_of
from localneuron.frontends.torch.tracing.structure import is_cache

UNTRACEABLE_INPUT = differences.Refusal(
    "A list or dict among a trace's inputs must have items, all of one type.",
    "real library",
    fix="Use a tuple there.",
)
UNTRACEABLE_OUTPUT = differences.Refusal(
    "A trace returns tensors, lists of tensors, dicts with string keys whose values are all tensors or all "
    "like tuples of them, and tuples of those. Numbers, strings and `None` are refused. For the output class "
    "of a transformers model this is a warning, and an error under `check`: transformers 5 gives one where "
    "the manual's `torchscript=True` gave a tuple.",
    "real library",
    fix="Return a tuple of the tensors that you need, from a wrapper if the model is not yours.",
)
OBJECT_OUTPUT = differences.PossibleRefusal(
    "A trace that returns a dataclass, or a cache of transformers. We return its tensors.",
    "real library",
)
REPEATED_INPUT = differences.PossibleRefusal(
    "One tensor given twice in `example_inputs`, which the tracer takes for one input.",
    "real library",
    fix="Pass a clone() in the second place.",
)

_ONLY_TENSORS = (
    "Only tensors, lists, tuples of tensors, or dictionary of tensors can be output from traced functions"
)


class Problem(NamedTuple):
    text: str  # The tracer's own.
    cause: str


def _items(value: Any, name: str) -> list[tuple[Any, str]]:
    if isinstance(value, Mapping):
        return [(item, f"{name}[{key!r}]") for key, item in value.items()]
    return [(x, f"{name}[{i}]") for i, x in enumerate(value)] if isinstance(value, list | tuple) else []


def _type_problems(value: Any, name: str) -> Iterator[Problem]:
    items = _items(value, name)
    for item in items:
        yield from _type_problems(*item)
    if not isinstance(value, list | dict):
        return
    lead, is_list = f"Tracer cannot infer type of {name}\n:", isinstance(value, list)
    if not items:
        rule = "List trace inputs must have elements" if is_list else "Dictionary inputs must have entries"
        yield Problem(lead + rule, f"{name} is empty")
    places = {structure.annotation(item): place for item, place in items if item is not None}
    if len(places) > 1:
        (first, here), (second, there), *_ = places.items()
        what, same = ("List", "element type") if is_list else ("Dictionary", "type")
        rule = f"{what} inputs to traced functions must have consistent {same}. Found {first} and {second}"
        yield Problem(lead + rule, f"{here} and {there} differ in type")


def _are_tensors(items: Any) -> bool:
    return all(isinstance(item, Tensor) for item in items)


def _output_problems(value: Any, name: str) -> Iterator[Problem]:
    if isinstance(value, tuple):
        for item in _items(value, name):
            yield from _output_problems(*item)
    elif isinstance(value, dict):
        rows = (item if isinstance(item, tuple) else [item] for item in value.values())
        if not all(map(_are_tensors, rows)) or not all(isinstance(key, str) for key in value):
            yield Problem(
                "An output of traced region cannot be understood by the tracer, only outputs matching "
                "dict[Union[str, Tensor], Union[Tensor, Tuple[Tensor, ...]]] can be a dictionary output of a "
                "traced function",
                f"{name} is a {structure.annotation(value)}",
            )
    elif not _are_tensors(value if isinstance(value, list) else [value]):
        yield Problem(_ONLY_TENSORS, f"{name} has the type {structure.annotation(value)}")


def _problem_of(outputs: Any) -> Problem | None:
    if outputs is None:
        return Problem("The traced function didn't return any values!", "it returns None")
    return next(_type_problems(outputs, "outputs"), None) or next(_output_problems(outputs, "outputs"), None)


def check_inputs(inputs: tuple) -> None:
    for problem in _type_problems(structure.map_inputs(lambda x: x, inputs), "example_inputs"):
        raise UNTRACEABLE_INPUT.error(problem.text, cause=problem.cause)


def check_outputs(outputs: Any) -> None:
    """Refuse outputs that the tracer does not accept. They come from `structure.plain_outputs`."""
    if problem := _problem_of(outputs):
        UNTRACEABLE_OUTPUT.refuse(problem.text, cause=problem.cause)


def _objects_in(value: Any, name: str) -> Iterator[tuple[Any, str]]:
    if not isinstance(value, Mapping) and (is_cache(value) or dataclasses.is_dataclass(value)):
        yield value, name
    for item in _items(value, name):
        yield from _objects_in(*item)


def check_results(returned: Any, outputs: Any, func: Callable[..., Any]) -> None:
    """Like `check_outputs`, but also check the objects that `func` itself `returned`."""
    if any(kind.__name__ == "ModelOutput" for kind in type(returned).__mro__):
        configs = (getattr(module, "config", None) for module in owners_of(func).values())
        if any(getattr(config, "torchscript", False) for config in configs):
            return None  # The release's own transformers would have returned a tuple.
        if problem := _problem_of(outputs):
            fix = "Set use_cache=False in the config, or return a tuple of tensors from a wrapper."
            return UNTRACEABLE_OUTPUT.tolerate(problem.text, cause=problem.cause, fix=fix)
    if found := next(_objects_in(returned, "outputs"), None):
        other = ", or set use_cache=False" if is_cache(found[0]) else ""
        OBJECT_OUTPUT.warn(
            f"The tracer may refuse an output of type {type(found[0]).__name__}",
            cause=f"{found[1]} is an object, and the tracer looks only into tuples, lists and dicts",
            fix=f"Return its tensors in tuples{other}.",
        )
    return check_outputs(outputs)


def warn_of_repeats(inputs: tuple) -> None:
    tensors = list(structure.tensors_of(structure.map_inputs(lambda x: x, inputs)))
    if len(set(map(id, tensors))) < len(tensors):
        REPEATED_INPUT.warn(
            "The tracer may refuse example_inputs that hold one tensor twice",
            cause="it tells inputs apart by identity, and then asserts that their layout is unchanged",
        )
