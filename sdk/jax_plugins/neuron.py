from localneuron.frontends.jax.plugin import initialize

__all__ = ["initialize"]
