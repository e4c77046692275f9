"""Every patch that localneuron makes to TensorFlow. Scripts rely on these without importing a plugin.

| Patched | Why |
|---|---|
| `script_ops._py_funcs` gets the NeuronOp | A saved model calls it by name, and no public API names one. |
| Keras 3's `load_model` | Keras 3 reads no SavedModel, so one that holds a NEFF goes to Keras 2. |
| `TF_USE_LEGACY_KERAS` is set | A program that uses Neuron expects `tf.keras` to be Keras 2. |

TensorFlow has no Python plugins, so a `.pth` file imports this into every process. It must stay this light.
That happens before pytest starts, which would warn of it without this word: PYTEST_DONT_REWRITE
"""

import os
import sys

TOKEN = "localneuron_NeuronOp"  # Saved models name their callback by this.
_CALLBACKS = "tensorflow.python.ops.script_ops"
_PLUGINS = (
    "localneuron.frontends.tensorflow",
    "neuronperf.tensorflow",
    "tensorflow.neuron",
    "tensorflow_neuron",
    "tensorflow_neuronx",
)
_kept: list[object] = []  # TensorFlow's registry holds weak references.


def register_operator(script_ops: object) -> None:
    from contextlib import suppress

    def execute(self: object, device: object, token: str, arguments: list) -> list:
        from localneuron.frontends.tensorflow import neuron_op

        return neuron_op.execute(*arguments)

    # A TensorFlow that has changed must still import. `frontends.tensorflow.private` names the change.
    with suppress(AttributeError, TypeError):
        kind = type("NeuronOp", (script_ops.EagerFunc,), {"__call__": execute})  # type: ignore[attr-defined]
        _kept.append(kind(None, [], False))
        script_ops._py_funcs._funcs[TOKEN] = _kept[-1]  # type: ignore[attr-defined]


def _load_traced_models(saving_api: object) -> None:
    """Make Keras 3's `load_model` hand a traced model to Keras 2."""
    from functools import wraps
    from pathlib import Path

    load = saving_api.load_model  # type: ignore[attr-defined]

    @wraps(load)
    def load_model(filepath: str, *args: object, **kwargs: object) -> object:
        graph = Path(str(filepath), "saved_model.pb")
        if not os.path.isfile(graph) or TOKEN.encode() not in graph.read_bytes():
            return load(filepath, *args, **kwargs)
        import tf_keras

        return tf_keras.models.load_model(filepath, *args, **kwargs)

    saving_api.load_model = load_model  # type: ignore[attr-defined]


def _imports_plugin(code: object) -> bool:
    inner = (each for each in code.co_consts if hasattr(each, "co_names"))  # type: ignore[attr-defined]
    names = code.co_names  # type: ignore[attr-defined]
    return any(name.startswith(_PLUGINS) for name in names) or any(map(_imports_plugin, inner))


def _uses_neuron() -> bool:
    """Whether the program that is importing TensorFlow uses Neuron.

    TensorFlow chooses its Keras at once, and scripts import the plugin only afterwards. So this looks ahead,
    at the names that the importing modules mention.
    """
    import traceback

    if "LOCALNEURON_INSTANCE" in os.environ or any(name in sys.modules for name in _PLUGINS):
        return True
    frames = traceback.walk_stack(sys._getframe())
    return any(_imports_plugin(frame.f_code) for frame, _ in frames if frame.f_globals is not globals())


_AFTER_IMPORT = {_CALLBACKS: register_operator, "keras.src.saving.saving_api": _load_traced_models}


class _Finder:
    def find_spec(self, name: str, path: list[str] | None = None, target: object = None) -> object:
        is_starting = name == "tensorflow.python"  # The first thing that TensorFlow imports.
        if not is_starting and name != _PLUGINS[0] and name not in _AFTER_IMPORT:
            return None
        from importlib import machinery, util

        if name not in _AFTER_IMPORT:
            if (not is_starting or _uses_neuron()) and util.find_spec("tf_keras"):
                os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
            return None
        spec = machinery.PathFinder.find_spec(name, path)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: type(sys)) -> None:  # type: ignore[valid-type]
                execute(module)
                _AFTER_IMPORT[name](module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
if _CALLBACKS in sys.modules:
    register_operator(sys.modules[_CALLBACKS])
