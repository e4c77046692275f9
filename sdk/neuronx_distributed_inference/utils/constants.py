from localneuron.libraries.nxdi.accuracy import TEST_PROMPT
from localneuron.libraries.nxdi.benchmark import BENCHMARK_REPORT_PATH, END_TO_END_MODEL
from localneuron.libraries.nxdi.models import MODEL_TYPES
from localneuron.libraries.nxdi.wrapper import CONTEXT_ENCODING_MODEL_TAG as CONTEXT_ENCODING_MODEL
from localneuron.libraries.nxdi.wrapper import SPECULATION_MODEL_TAG as SPECULATION_MODEL
from localneuron.libraries.nxdi.wrapper import TOKEN_GENERATION_MODEL_TAG as TOKEN_GENERATION_MODEL

__all__ = [
    "BENCHMARK_REPORT_PATH",
    "CONTEXT_ENCODING_MODEL",
    "END_TO_END_MODEL",
    "MODEL_TYPES",
    "SPECULATION_MODEL",
    "TEST_PROMPT",
    "TOKEN_GENERATION_MODEL",
]
