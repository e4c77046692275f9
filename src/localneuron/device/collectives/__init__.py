"""The ranks of a job: meeting at each collective, exchanging its data, and explaining a hang."""
