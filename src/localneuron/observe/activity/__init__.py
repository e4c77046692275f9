"""What the monitors read: each core's counters, and a record of each process that has held cores.

Both are always kept, so a monitor can start at any time and costs the watched process nothing.
"""
