"""Jobs of two ranks on loopback, in which rank 1 sends an object that leaves a file when it is unpickled.

For each case, it prints what rank 0 saw and whether it unpickled the object.
"""

import json
import multiprocessing
import os
from pathlib import Path

import torch_xla.core.xla_model as xm
from localneuron.frontends.torch.distributed import joining
from localneuron.frontends.torch.xla.distributed import rendezvous
from localneuron.network import LOOPBACK, reserved_port
from torch_xla._internal import pjrt

ONE_NODE, NODES = {"LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "{rank}"}, {"GROUP_RANK": "{rank}"}
OWN_HOMES = {"LOCALNEURON_HOME": "home-{rank}"}  # As two users or two machines have.
CASES = {
    "one user": ONE_NODE,
    "another user": ONE_NODE | OWN_HOMES | {"STRANGER": ""},
    "nodes with a secret": NODES | OWN_HOMES | {"LOCALNEURON_JOB_SECRET": "ours"},
    "a wrong secret": NODES | {"LOCALNEURON_JOB_SECRET": "of {rank}", "STRANGER": ""},
    "nodes without a secret": NODES | OWN_HOMES,
}


class Marker:
    def __reduce__(self):
        return exec, ("import os; open('unpickled-' + os.environ['RANK'], 'w').close()",)


def attempt(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "ran"


def work(rank, variables, results):
    os.environ.update({name: text.format(rank=rank) for name, text in variables.items()}, RANK=str(rank))
    if rank and "STRANGER" in variables:  # It does not care whom it joins.
        joining.RankInfo.is_signed = lambda *_: True
    sent = Marker() if rank else None
    seen = [attempt(lambda: 1 / (xm.mesh_reduce("numbers", rank + 1, sum) == 3))]
    if seen == ["ran"]:
        seen.append(attempt(lambda: xm.mesh_reduce("object", sent, list)))
        os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
        seen.append(attempt(lambda: xm.mesh_reduce("object", sent, list)))
        seen.append(attempt(lambda: rendezvous.gather_objects("object", sent, [0, 1])))
    if rank == 0:
        results.put(seen)


def gathered_secrets():
    return rendezvous.gather_objects("secrets", Path(os.environ["LOCALNEURON_JOB_SECRET"]), [0, 1])[0].name


if __name__ == "__main__":
    context, outcomes = multiprocessing.get_context("fork"), {}
    for name, variables in CASES.items():
        with reserved_port() as port:
            common = {"WORLD_SIZE": "2", "NEURON_RT_ROOT_COMM_ID": f"{LOOPBACK}:{port}"}
            results = context.Queue()
            ranks = [context.Process(target=work, args=(r, variables | common, results)) for r in range(2)]
            for each in ranks:
                each.start()
            try:
                outcomes[name] = [results.get(timeout=60), Path("unpickled-0").exists()]
            finally:
                for each in ranks:
                    each.kill()
                    each.join()
        Path("unpickled-0").unlink(missing_ok=True)
    os.environ["NEURONCORE_NUM_DEVICES"] = "2"
    outcomes["spawned"] = pjrt.run_multiprocess(gathered_secrets, start_method="fork")
    print(json.dumps(outcomes))
