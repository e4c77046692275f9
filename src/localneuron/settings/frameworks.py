"""The variables of the JAX front end."""

from localneuron.settings.declare import free_text, optional, switch

FORCE_PLUGIN_REGISTRATION = switch(
    "NEURON_FORCE_PJRT_PLUGIN_REGISTRATION",
    "JAX gets the `neuron` platform also on Inf1, and in a process that uses Neuron through PyTorch.",
)
TRIVIAL_ON_CPU = switch(
    "NEURON_RUN_TRIVIAL_COMPUTATION_ON_CPU", "JAX computes whatever holds no collective on the CPU, uncast."
)
PROCESSES_NUM_DEVICES = free_text(
    "NEURON_PJRT_PROCESSES_NUM_DEVICES",
    "a count of cores for each process, with commas between",
    "How many of its cores each process of a JAX job lists.",
)
PROCESS_INDEX = optional(
    "NEURON_PJRT_PROCESS_INDEX", 0, 2**20, "This JAX process's place in `NEURON_PJRT_PROCESSES_NUM_DEVICES`."
)
