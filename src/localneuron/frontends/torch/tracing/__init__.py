"""`torch_neuronx.trace`: record a function, compile it, and wrap the NEFF in a ScriptModule."""
