# A module, so that a real `nemo` package beside it comes first.
from localneuron.libraries.nxd.unbuilt import refuse_nemo as _refuse

_refuse()
