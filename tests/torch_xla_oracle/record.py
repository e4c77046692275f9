"""Run every program, and print what each did as JSON. This imports nothing of localneuron's.

To record anew, run it with the real torch-xla 2.7.0 and torch 2.7.0:

    PJRT_DEVICE=CPU python record.py > answers.json
"""

import contextlib
import json
import logging
import sys
import warnings

import operator_programs
import tensor_programs
import torch
import training_programs

import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met

PROGRAMS = operator_programs.PROGRAMS | tensor_programs.PROGRAMS | training_programs.PROGRAMS


def summary(result):
    """A tensor becomes its shape, its type and two sums that depend on every element and its place."""
    if isinstance(result, list | tuple):
        return [summary(each) for each in result]
    if not isinstance(result, torch.Tensor):
        return result
    values = result.detach().cpu().double().flatten().nan_to_num(7, 8, 9)
    weights = torch.arange(len(values)).double().cos()
    sums = (float(f"{x.item() / max(len(values), 1):.5g}") for x in (values.abs().sum(), values @ weights))
    return [str(list(result.shape)), str(result.dtype).removeprefix("torch."), *sums]


def count(metric):
    return (met.metric_data(metric) or [0])[0]


def outcome(name, size):
    """Each program has a size of its own, so that it shares no graph with another."""
    print(name, file=sys.stderr)
    torch.manual_seed(0)
    met.clear_all()
    try:
        found = {"result": summary(PROGRAMS[name](size))}
        xm.wait_device_ops()
        on_cpu = sorted(each for each in met.counter_names() if each.startswith("aten::"))
        found |= {"compiles": count("CompileTime"), "runs": count("ExecuteTime"), "on_cpu": on_cpu}
    except Exception as error:
        found = {"result": "raises"}
        print(type(error).__name__, str(error).partition("\n")[0][:200], file=sys.stderr)
    with contextlib.suppress(Exception):
        xm.mark_step()
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable()
    chosen = sys.argv[1:] or [""]
    lines = (
        f"{json.dumps(name)}: {json.dumps(outcome(name, size))}"
        for size, name in enumerate(PROGRAMS, 5)
        if any(word in name for word in chosen)
    )
    print("{\n" + ",\n".join(lines) + "\n}")
