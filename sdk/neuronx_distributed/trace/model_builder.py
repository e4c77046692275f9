from localneuron.libraries.sharded.builder import BaseModelInstance, ModelBuilder

__all__ = ["BaseModelInstance", "ModelBuilder"]
