"""Importing this serves, in the role that `DMLC_ROLE` names, until the job ends."""

from localneuron.libraries.byteps.roles import serve_or_exit as _serve_or_exit

_serve_or_exit()
