from localneuron.libraries.nxdi.unbuilt import ParallelKernel, compile_py_func

__all__ = ["ParallelKernel", "compile_py_func"]
