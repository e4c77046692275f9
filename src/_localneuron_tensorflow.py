"""Gives TensorFlow what the real plugin adds to it, which scripts use without importing the plugin.

That is the operator that runs a saved model's NEFFs, and Keras 2 as `tf.keras`.
TensorFlow has no Python plugins, so a `.pth` file imports this into every process. It must stay this light.
"""

import os
import sys

TOKEN = "localneuron_NeuronOp"  # Saved models name their callback by this.
_CALLBACKS = "tensorflow.python.ops.script_ops"
_kept: list[object] = []  # TensorFlow's registry holds weak references.


def register_operator(script_ops: object) -> None:
    class NeuronOp(script_ops.EagerFunc):  # type: ignore[name-defined]
        def __call__(self, device: object, token: str, arguments: list) -> list:
            from localneuron.frontends.tensorflow import neuron_op

            return neuron_op.execute(*arguments)

    _kept.append(NeuronOp(None, [], False))
    script_ops._py_funcs._funcs[TOKEN] = _kept[-1]  # type: ignore[attr-defined]


class _Finder:
    def find_spec(self, name: str, path: list[str] | None = None, target: object = None) -> object:
        if name not in ("tensorflow.python", _CALLBACKS):
            return None
        from importlib import machinery, util

        if name == "tensorflow.python":  # The first thing that TensorFlow imports.
            if util.find_spec("tf_keras"):
                os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
            return None
        spec = machinery.PathFinder.find_spec(name, path)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: type(sys)) -> None:  # type: ignore[valid-type]
                execute(module)
                register_operator(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
if _CALLBACKS in sys.modules:
    register_operator(sys.modules[_CALLBACKS])
