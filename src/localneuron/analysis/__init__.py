"""Predictions, findings and pages: what localneuron tells a user that a device would not."""
