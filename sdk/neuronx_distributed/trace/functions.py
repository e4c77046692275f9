from localneuron.frontends import names as _names
from localneuron.libraries.sharded.builder_v2 import shard_checkpoint
from localneuron.libraries.sharded.steps import compile, trace

__all__ = ["compile", "shard_checkpoint", "trace"]

_names.require_module(__name__)
