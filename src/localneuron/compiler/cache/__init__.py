"""The persistent compile cache, which keeps the NEFFs of just-in-time graphs between runs."""
