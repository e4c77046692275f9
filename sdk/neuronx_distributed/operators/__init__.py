from neuronx_distributed.operators import argmax, topk

__all__ = ["argmax", "topk"]
