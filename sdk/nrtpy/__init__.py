"""Load, execute and benchmark NEFFs from Python."""

from localneuron.frontends.nrt.models import TensorInfo
from localneuron.frontends.nrt.nrtpy import BenchmarkResult as BenchmarkResult
from localneuron.frontends.nrt.nrtpy import NrtError as NrtError
from localneuron.frontends.nrt.nrtpy import NrtpyError as NrtpyError
from localneuron.frontends.nrt.nrtpy import NrtpyModel as NrtpyModel
from localneuron.frontends.nrt.nrtpy import NrtpyTensor as NrtpyTensor
from localneuron.frontends.nrt.nrtpy import configure as configure
from localneuron.frontends.nrt.nrtpy import get_nrtpy_singleton as get_nrtpy_singleton
from localneuron.frontends.nrt.nrtpy import reset as reset
from localneuron.frontends.nrt.tensors import Tensor

NrtTensor, TensorMetadata = Tensor, TensorInfo
