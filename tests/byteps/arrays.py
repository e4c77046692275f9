"""The least binding there can be, for NumPy arrays. Importing it joins the job."""

import os
import sys
import time

import numpy as np

from localneuron.libraries.byteps.compressors import Compressor
from localneuron.libraries.byteps.net.wire import Kind
from localneuron.libraries.byteps.worker import basics as bps
from localneuron.libraries.byteps.worker.transfer import Transfer

__all__ = [
    "Compressor",
    "Kind",
    "bps",
    "forever",
    "np",
    "os",
    "push_pull",
    "rank",
    "start",
    "time",
    "until",
    "wait",
]

sys.stdout.reconfigure(line_buffering=True, write_through=False)  # Ranks share it, so write whole lines.
bps.init()
rank = bps.rank()


def start(name, values, kind=Kind.SUM, **options):
    values = np.array(values)
    transfer = Transfer(name, kind, values, values, **options)
    bps.engine().submit(transfer)
    return transfer


def wait(transfer):
    bps.engine().wait(transfer)
    return transfer.result


def push_pull(name, values, kind=Kind.SUM, **options):
    return wait(start(name, values, kind, **options))


def until(file):
    while not os.path.exists(file):
        time.sleep(0.02)


def forever():
    push_pull("weights", np.ones(100_000))
    print("training", os.getpid())
    while True:
        push_pull("weights", np.ones(100_000))
        time.sleep(0.02)
