from localneuron.frontends.torch.xla.utilities import KeydQueue, Queue, QueueBase

__all__ = ["KeydQueue", "Queue", "QueueBase"]
