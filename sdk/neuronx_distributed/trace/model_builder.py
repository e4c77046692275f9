from localneuron.frontends import names as _names
from localneuron.libraries.sharded.builder import BaseModelInstance, ModelBuilder
from localneuron.libraries.sharded.steps import compile, trace

__all__ = ["BaseModelInstance", "ModelBuilder", "compile", "trace"]

_names.follow_release(globals())
