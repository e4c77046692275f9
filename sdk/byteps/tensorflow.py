from localneuron.ps.unbuilt import refuse as _refuse

_refuse(__name__)
