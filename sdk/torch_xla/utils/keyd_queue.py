from localneuron.frontends.torch.xla.queues import KeydQueue, Queue, QueueBase

__all__ = ["KeydQueue", "Queue", "QueueBase"]
