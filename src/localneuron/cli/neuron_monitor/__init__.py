"""`neuron-monitor`, and the three scripts that read its reports."""
