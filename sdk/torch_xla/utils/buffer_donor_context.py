from localneuron.frontends.torch.lazy.donors import alias_with_buffer_donor_config

__all__ = ["alias_with_buffer_donor_config"]
