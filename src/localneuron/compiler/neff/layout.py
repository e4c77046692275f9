"""The members of our own NEFFs."""

# Raise this with any change to what a member holds, and keep reading the older ones.
FORMAT_VERSION = 1

MANIFEST = "localneuron.json"
GRAPHS = "kelf-a.json"
TENSORS = "sg00/def.json"
GRAPH = "sg00/graph.stablehlo"
MEMORY = "sg00/memory.json"
SCHEDULE = "sg00/schedule.json"
WEIGHTS = "sg00/weights.bin"

# The host computes on mapped weights in place, which needs them aligned.
WEIGHT_ALIGNMENT = 64
