from localneuron.libraries.sharded.steps import (
    CompilationArtifacts,
    ModelBuilderConstants,
    ModelParamInfo,
    ProvidedArgInfo,
    TraceArtifacts,
)

__all__ = [
    "CompilationArtifacts",
    "ModelBuilderConstants",
    "ModelParamInfo",
    "ProvidedArgInfo",
    "TraceArtifacts",
]
