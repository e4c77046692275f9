from localneuron.libraries.nxd_training.unbuilt import refuse_modules as _refuse

_refuse()
