from localneuron.frontends.torch.training.queues import KeydQueue, Queue, QueueBase

__all__ = ["KeydQueue", "Queue", "QueueBase"]
