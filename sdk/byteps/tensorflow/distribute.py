from localneuron.libraries.byteps.unbuilt import refuse as _refuse

_refuse(__name__)
