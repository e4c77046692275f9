from localneuron.frontends import names as _names
from localneuron.targets import releases as _releases

if _releases.named():  # With no release named, every model that localneuron has is found.
    _names.require_module(__name__)
