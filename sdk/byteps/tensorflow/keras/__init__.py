from byteps.tensorflow.keras import callbacks
from localneuron.libraries.byteps.tensorflow.models import broadcast, broadcast_global_variables, push_pull
from localneuron.libraries.byteps.tensorflow.models import load_tf_keras_model as load_model
from localneuron.libraries.byteps.tensorflow.ops import Compression
from localneuron.libraries.byteps.tensorflow.optimizers import keras_optimizer as DistributedOptimizer
from localneuron.libraries.byteps.worker.basics import init, local_rank, local_size, rank, shutdown, size

__all__ = [
    "Compression",
    "DistributedOptimizer",
    "broadcast",
    "broadcast_global_variables",
    "callbacks",
    "init",
    "load_model",
    "local_rank",
    "local_size",
    "push_pull",
    "rank",
    "shutdown",
    "size",
]
