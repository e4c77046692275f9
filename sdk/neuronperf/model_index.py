from localneuron.libraries.neuronperf.model_index import (
    MODEL_INDEX_SUFFIX,
    append,
    copy,
    create,
    delete,
    filter,
    generate_id,
    load,
    move,
    save,
)

__all__ = [
    "MODEL_INDEX_SUFFIX",
    "append",
    "copy",
    "create",
    "delete",
    "filter",
    "generate_id",
    "load",
    "move",
    "save",
]
