from localneuron.libraries.tnx.models import save_pretrained_split

__all__ = ["save_pretrained_split"]
