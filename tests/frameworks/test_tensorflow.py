"""`tensorflow_neuronx` and `tensorflow.neuron`, with TensorFlow on the CPU as the oracle."""

import contextlib
import gc
import importlib.util
import io
import json
import os
import random
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from frameworks.apart import Lazy
from localneuron.errors import DeviceError, DeviceWarning, InputError
from localneuron.simulations import current_simulation
from support import EXACT, ROOT, command, execute, python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("tf_keras"), reason="needs the tensorflow extra")
tf, tfn, tfnx = map(Lazy, ["tensorflow", "tensorflow.neuron", "tensorflow_neuronx"])

ENVIRONMENT = {"NEURON_CC_FLAGS": EXACT, "TF_CPP_MIN_LOG_LEVEL": "2", "TF_USE_LEGACY_KERAS": "1"}
GOLDEN = ROOT / "tests" / "golden" / "tensorflow_1"
X, W = (np.random.default_rng(0).normal(size=size).astype(np.float32) for size in [(4, 8), (8, 8)])


def assert_close(actual, expected, tolerance=1e-5):
    tf.nest.assert_same_structure(actual, expected)
    for ours, theirs in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=10 * tolerance, atol=tolerance, strict=True)


def mlp():
    tf.keras.utils.set_random_seed(0)
    layers = tf.keras.layers
    return tf.keras.Sequential([layers.Input(8), layers.Dense(16, "relu"), layers.Dense(3)])


def tool(name, *words):
    """A command's status and output. It runs here, since importing TensorFlow takes seconds."""
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
        status = importlib.import_module(f"localneuron.cli.{name}").main(list(map(str, words)))
    return status, out.getvalue()


def models_on_cores():
    gc.collect()
    return np.array([core.models for core in current_simulation().acquire_cores()])


def test_attention_and_convolution_layers_run_wholly_on_a_core():
    layers = tf.keras.layers
    tokens, image = layers.Input(5, dtype="int64"), layers.Input((12, 12, 3))
    text = layers.Embedding(20, 8)(tokens)
    text = layers.LayerNormalization()(text + layers.MultiHeadAttention(2, 4)(text, text))
    seen = layers.SeparableConv2D(4, 3, activation="gelu")(layers.BatchNormalization()(image))
    seen = layers.UpSampling2D(interpolation="bilinear")(
        layers.Conv2DTranspose(3, 3, 2)(layers.MaxPool2D()(seen))
    )
    model = tf.keras.Model([tokens, image], {"text": layers.Dropout(0.5)(text), "image": seen})
    traced = tfnx.trace(model, [tf.zeros([2, 5], tf.int64), tf.zeros([2, 12, 12, 3])])
    inputs = [np.arange(10).reshape(2, 5), tf.random.stateless_normal([2, 12, 12, 3], [0, 0])]
    assert traced.on_neuron_ratio == 1
    assert_close(traced(inputs), model(inputs))
    with pytest.raises(tf.errors.OpError, match="out-of-bound"):
        traced([inputs[0] + 11, inputs[1]])


def test_neuronperf_compiles_and_benchmarks_a_saved_model(tmp_path):
    perf, model, outputs = importlib.import_module("neuronperf.tensorflow"), mlp(), []
    del os.environ["NEURON_CC_FLAGS"]
    places = {"models_dir": str(tmp_path), "filename": str(tmp_path / "index")}
    index = perf.compile(model, tf.constant(X), 4, performance_levels=0, **places)
    once = {"n_models": 1, "workers_per_model": 1, "max_infers": 2, "multiprocess": False}
    [report] = perf.benchmark(index, tf.constant(X), postprocess_fn=outputs.append, **once)
    assert report["total_infs"] == 8 and report["predicted_throughput"] > 0
    assert_close(outputs[-1], model(X))


def test_the_default_cast_rounds_and_variables_are_frozen():
    del os.environ["NEURON_CC_FLAGS"]
    weight = tf.Variable(W)
    traced = tfnx.trace(tf.function(lambda x: x @ weight, jit_compile=True), X)
    weight.assign(0 * W)
    rounded_x, rounded_w = (x.astype(tf.bfloat16.as_numpy_dtype).astype(np.float32) for x in (X, W))
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(traced, [X] * 8)), [rounded_x @ rounded_w] * 8)


def combined(a, b):
    return {"sum": a @ W + b, "others": (a, tf.shape(a), tf.math.top_k(b, 2).indices)}


@pytest.mark.parametrize("kind", ["tuple", "dict"])
def test_arguments_and_results_keep_their_structure_through_saving(kind, tmp_path):
    example = (X, X) if kind == "tuple" else {"a": X, "b": X}
    traced = tfnx.trace(combined, example)
    traced.save(tmp_path)
    arguments, expected = (X, -X) if kind == "tuple" else ({"a": X, "b": -X},), combined(tf.constant(X), -X)
    for model in (traced, tf.keras.models.load_model(tmp_path)):
        assert_close(model(*arguments), expected)
    if kind == "dict":
        assert_close(traced(b=-X, a=X), expected)


def mixed(x):
    spectrum = tf.abs(tf.signal.fft(tf.complex(x @ W, x)))
    tf.debugging.assert_less(tf.reduce_max(x), 50.0, "too large")
    return spectrum @ W, tf.reduce_sum(tf.boolean_mask(x, x > 0))


def test_what_cannot_be_compiled_is_listed_and_runs_on_the_cpu():
    line = mixed.__code__.co_firstlineno + 1
    with pytest.warns(DeviceWarning, match=rf"FFT FFT at .*test_tensorflow.py:{line}: .*complex64"):
        traced = tfnx.trace(mixed, X)
    assert 0 < traced.on_neuron_ratio < 1
    assert_close(traced(-X), mixed(tf.constant(-X)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large"):
        traced(X + 99)
    assert {"FFT", "Where"} < set(tfnx.analyze_model(mixed, X)["unsupported_operators"])


def test_a_node_that_only_the_compiler_refuses_is_found_and_a_loop_stays_on_the_cpu(tmp_path):
    lstm = tf.keras.layers.LSTM(4)

    def function(x):
        return tf.linalg.cholesky(x @ tf.transpose(x)), tf.tanh(lstm((x @ W)[..., None]))

    with pytest.warns(DeviceWarning, match=r"(?s)While .*a loop.*Cholesky Cholesky"):
        tfnx.trace(function, X).save(tmp_path)
    gc.collect()
    assert_close(tf.saved_model.load(str(tmp_path))(X), function(tf.constant(X)))


def test_a_subgraph_builder_function_places_each_node():
    del os.environ["NEURON_CC_FLAGS"]
    model = mlp()
    on_cpu = tfnx.trace(model, X, subgraph_builder_function=lambda node: node.op != "MatMul")
    on_core = tfnx.trace(model, X, subgraph_builder_function=lambda node: node.op == "MatMul")
    assert (on_cpu.on_neuron_ratio, on_core.on_neuron_ratio) == (3 / 5, 2 / 5)
    assert_close(on_cpu(X), model(X))
    assert 1e-4 < np.abs(on_core(X) - model(X)).max() < 5e-2


def test_analyze_model_counts_operators():
    assert tfnx.analyze_model(mlp(), X) == {
        "percent_supported": 100.0,
        "supported_count": 5,
        "total_count": 5,
        "supported_operators": {"BiasAdd", "MatMul", "Relu"},
        "unsupported_operators": [],
        "operators": ["BiasAdd", "MatMul", "Relu"],
        "operator_count": {"MatMul": 2, "BiasAdd": 2, "Relu": 1},
    }
    del os.environ["NEURON_CC_FLAGS"]
    assert tfn.analyze_model(lambda x: tf.gather(x, [1]) * 2, X)["unsupported_operators"] == ["GatherV2"]


def test_a_dynamic_batch_survives_saving_and_replication(tmp_path):
    os.environ["NEURON_CC_FLAGS"] += f" --dynamic-batch-size --workdir {tmp_path / 'work'}"
    model = mlp()
    traced = tfnx.trace(model, X[:3])
    traced.save(tmp_path / "saved")
    replicated = tfn.auto_multicore(tf.keras.models.load_model(tmp_path / "saved"), X[:3], num_cores=2)
    gc.collect()
    for batch in (W, X[:1], X[:0]):
        assert_close([traced(batch), replicated(batch)], [model(batch)] * 2)
    assert_close(execute(next(tmp_path.glob("work/*/graph.neff")).read_bytes(), X[:3]), [model(X[:3])])
    with pytest.raises(DeviceError, match="one batch size"):
        tfnx.trace(tf.reduce_sum, X)


def test_a_model_takes_four_cores_or_as_many_as_asked_until_it_is_dropped(tmp_path):
    before, traced = models_on_cores(), tfnx.trace(mlp(), X)
    traced.save(tmp_path / "one")
    status, _ = tool(
        "tf_neuron_auto_multicore", tmp_path / "one", "--num_cores", 7, "--new_model_dir", tmp_path / "7"
    )
    models, taken = [traced, tfn.auto_multicore(traced, X, 2), tf.keras.models.load_model(tmp_path / "7")], []
    for model in models:
        assert_close(model(X), mlp()(X))
        taken.append((models_on_cores() - before).sum())
    assert (status, taken) == (0, [4, 6, 13])
    del models[1:], model
    assert (models_on_cores() - before).sum() == 4
    with pytest.raises(tf.errors.OpError, match="this process has 32"):
        tfn.auto_multicore(traced, X, 33)(X)


def test_bad_calls_name_their_cause():
    traced, count = tfnx.trace(mlp(), X), tf.Variable(0.0)
    calls = {
        r"traced with float32 \(4, 8\)": lambda: traced(W),
        "traced with 1 tensors": lambda: traced([X, X]),
        "only tensors, not a int": lambda: tfnx.trace(mlp(), (X, 3)),
        "must be a Keras model": lambda: tfnx.trace("model", X),
        "writes to a variable": lambda: tfnx.trace(lambda x: x + count.assign_add(1), X),
        "no NeuronOp": lambda: tfn.auto_multicore(mlp(), X, 2),
        "Invalid num_cores": lambda: tfn.auto_multicore(traced, X, 0),
    }
    for words, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=words):
            call()
    os.environ["NEURON_CC_FLAGS"] = "--extract-weights trn1.2xlarge --dynamic-batch-size"
    with pytest.raises(DeviceError, match="does not work with"):
        tfnx.trace(mlp(), X)


def test_the_golden_saved_model_still_runs():
    x = X[:2, :3].round()
    assert_close(
        tf.keras.models.load_model(GOLDEN)(x), np.maximum(x @ np.arange(-6, 6, dtype="f4").reshape(3, 4), 0)
    )


def test_the_check_model_script(tmp_path):
    model = tf.keras.Sequential([tf.keras.Input(8), mlp(), tf.keras.layers.Lambda(lambda x: tf.math.atan(x))])
    model.save(tmp_path / "plain")
    os.environ["NEURON_CC_FLAGS"] = "--neuroncore-pipeline-cores=2"
    with pytest.warns(DeviceWarning, match="Atan"):
        tfn.trace(model, X).save(tmp_path / "compiled")
    plain, compiled = (
        [
            line.split()
            for line in tool("tf_neuron_check_model", tmp_path / name, "--expand_subgraph")[1].splitlines()
        ]
        for name in ("plain", "compiled")
    )
    assert ["MatMul", "2", "Yes"] in plain and ["Atan", "1", "No"] in plain and plain[-1][-1] == "83.3"
    assert all(row in compiled for row in (["NeuronOp", "1", "Yes"], ["Atan", "1", "No"], ["MatMul", "2"]))
    assert any("at least 2 NeuronCore(s)" in " ".join(row) for row in compiled)


def graph_def_of(function):
    return (
        tf.function(function).get_concrete_function(tf.TensorSpec([None, 8], name="x")).graph.as_graph_def()
    )


def neuron_cc(path, input="x:0", output="Identity:0"):
    config = json.dumps({"inputs": {input: [[4, 8], "float32"]}, "outputs": [output]})
    words = "--framework", "TENSORFLOW", "--io-config", config, "--output", f"{path}.neff"
    return tool("neuron_cc", "compile", path, *words)


RUN_ON_INF1 = """
    import sys
    import numpy as np
    import tensorflow as tf
    sys.path.append(sys.argv[2])
    from support import execute

    folder = sys.argv[1]
    x = np.load(f"{folder}/x.npy")
    results = [tf.keras.models.load_model(f"{folder}/traced")(x).numpy()]
    results += [execute(open(f"{folder}/{name}.neff", "rb").read(), x)[0] for name in ("plain", "frozen.pb")]
    np.save(f"{folder}/results.npy", results)
"""


def test_inf1_runs_a_trace_a_saved_model_and_a_graph_def_in_a_new_process(tmp_path):
    del os.environ["NEURON_CC_FLAGS"]
    model = mlp()
    model.save(tmp_path / "plain")
    tfn.trace(model, X).save(tmp_path / "traced")
    w1, b1, w2, b2 = model.get_weights()
    frozen = graph_def_of(lambda x: tf.nn.relu(x @ w1 + b1) @ w2 + b2)
    (tmp_path / "frozen.pb").write_bytes(frozen.SerializeToString())
    np.save(tmp_path / "x.npy", X)
    assert neuron_cc(tmp_path / "frozen.pb")[0] == 0
    assert neuron_cc(tmp_path / "plain", model.input_names[0], model.output_names[0])[0] == 0
    python(RUN_ON_INF1, tmp_path, ROOT / "tests")
    for result in np.load(tmp_path / "results.npy"):
        assert 1e-4 < np.abs(result - model(X)).max() < 5e-2
        assert np.array_equal(result, result.astype(tf.bfloat16.as_numpy_dtype).astype(np.float32))


def test_neuron_cc_lists_unsupported_nodes_and_refuses_damage(tmp_path):
    path, graph_def = tmp_path / "model.pb", graph_def_of(lambda x: tf.math.atan(x @ W, name="angle"))
    path.write_bytes(graph_def.SerializeToString())
    assert "Atan angle: neuron-cc does not list it" in neuron_cc(path)[1]
    assert "no node named 'nowhere'" in neuron_cc(path, output="nowhere:0")[1]
    weight = next(node for node in graph_def.node if node.op == "Const")
    weight.attr["value"].tensor.tensor_shape.dim[0].size = 2**40
    path.write_bytes(graph_def.SerializeToString())
    assert "the file cannot fill" in neuron_cc(path)[1]
    sound = graph_def_of(lambda x: tf.nn.relu(x[:, :3] @ W[:3, :3])).SerializeToString()
    rng, statuses = random.Random(0), set()
    for _ in range(60):
        damaged = bytearray(sound[: rng.choice([len(sound), rng.randrange(1, len(sound))])])
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        path.write_bytes(damaged)
        statuses.add(neuron_cc(path)[0])
    assert statuses == {0, 70}


def test_a_damaged_saved_model_is_refused(tmp_path):
    for number, name in enumerate(["saved_model.pb", "variables/variables.data-00000-of-00001"]):
        folder = Path(shutil.copytree(GOLDEN, tmp_path / str(number)))
        (folder / name).write_bytes((folder / name).read_bytes()[:100])
        status, output = tool("tf_neuron_check_model", folder)
        assert status == 2 and f"Cannot read {folder}" in output
    status, output = tool("tf_neuron_auto_multicore", GOLDEN, "--num_cores", 2, "--new_model_dir", tmp_path)
    assert status == 2 and "already exists" in output


def test_check_reports_a_traced_model(tmp_path):
    (tmp_path / "job.py").write_text(
        "import tensorflow as tf, tensorflow.neuron, tensorflow_neuronx\n"
        "assert tf.keras.Model.__module__.startswith('tf_keras')\n"
        "x = tf.random.stateless_normal([8, 8], [0, 0])\n"
        "def job(x):\n"
        "    x = tf.signal.fft(tf.complex(x, x))\n"
        "    return (tf.abs(x) + 1000) @ (tf.eye(8) - 1 / 8)\n"
        "tensorflow_neuronx.trace(job, x)(x)\n"
    )
    del os.environ["NEURON_CC_FLAGS"]
    del os.environ["TF_USE_LEGACY_KERAS"]
    result = command(
        "localneuron", "check", "--json", "report.json", "--", sys.executable, "job.py", cwd=tmp_path
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["command_status"] == 0, result.stderr
    assert {("fallback", 5), ("drift", 6)} <= {(f["kind"], f["source"]["line"]) for f in report["findings"]}
    assert [graph["executions"] for graph in report["graphs"]] == [1]


@pytest.mark.exhaustive
def test_resnet_50_is_traced_saved_and_reloaded_in_a_new_process(tmp_path):
    model = tf.keras.applications.ResNet50(weights=None, classifier_activation=None)
    image = tf.random.stateless_normal([1, 224, 224, 3], [0, 0])
    traced = tfnx.trace(model, image)
    traced.save(tmp_path / "resnet")
    np.save(tmp_path / "image.npy", image)
    reload = "np.save('out.npy', tf.keras.models.load_model('resnet')(np.load('image.npy')))"
    python(f"import numpy as np, tensorflow as tf; {reload}", cwd=tmp_path)
    expected = model(image).numpy()
    assert traced.on_neuron_ratio == 1
    assert np.linalg.norm(np.load(tmp_path / "out.npy") - expected) < 1e-5 * np.linalg.norm(expected)


def in_session(folder, fetches, feeds):
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        tf.compat.v1.saved_model.load(session, ["serve"], str(folder))
        return session.run(fetches, feeds)


def compile_a_sessions_model(tmp_path):
    v1, compile, plain = tf.compat.v1, tfn.saved_model.compile, tmp_path / "plain"
    with v1.Session(graph=tf.Graph()) as session:
        x = v1.placeholder(tf.float32, [None, 8], "x")
        hidden = tf.nn.relu(x @ v1.Variable(W, use_resource=False), "hidden")
        left, right = tf.split(hidden @ v1.Variable(W.T), 2, 1, name="halves")
        session.run(v1.global_variables_initializer())
        ends = {"batch": x}, {"left": left, "right": right}
        v1.saved_model.simple_save(session, str(plain), *ends)
        assert (
            tfn.saved_model.simple_save(session, tmp_path / "whole", *ends, batch_size=4)["OnNeuronRatio"]
            == 1
        )
    fetches, feeds = ["halves:0", "halves:1"], {"x:0": X}
    expected = in_session(plain, fetches, feeds)
    actual = in_session(tmp_path / "whole", fetches, feeds)
    assert_close(actual, expected, 0.1)
    assert not np.array_equal(actual, expected)  # Inf1 casts.
    with pytest.raises(ValueError, match="shape"):
        in_session(tmp_path / "whole", fetches, {"x:0": X[:3]})
    split = tmp_path / "split" / "1"
    result = compile(
        plain, split, model_feed_dict={"x:0": X[:3]}, no_fuse_ops=["hidden"], dynamic_batch_size=True
    )
    assert result == {"OnNeuronRatio": 0.75}
    assert_close(in_session(split, fetches, feeds), expected, 0.1)
    loaded = tf.saved_model.load(str(split))
    assert_close(loaded.signatures["serving_default"](tf.constant(X))["right"], expected[1], 0.1)
    assert compile(plain, tmp_path / "none", 4, minimum_segment_size=5) == {"OnNeuronRatio": 0}
    assert_close(in_session(tmp_path / "none", fetches, feeds), expected)
    mistakes = {
        "no input 'y'": {"model_shape_feed_dict": {"y": [1, 8]}},
        "fit the model's shape": {"model_shape_feed_dict": {"batch": [1, 9]}},
        "no signature": {"signature_def_key": "other"},
        "no graph with the tags": {"tags": ["train"]},
    }
    for words, options in mistakes.items():
        with pytest.raises(ValueError, match=words):
            compile(plain, tmp_path / "never", **options)
    with pytest.raises(InputError, match="already exists"):
        compile(plain, split)


def compile_a_keras_model(tmp_path):
    model = mlp()
    model.save(tmp_path / "plain")
    assert tfn.saved_model.compile(tmp_path / "plain", tmp_path / "new", 4) == {"OnNeuronRatio": 1}
    loaded = tf.saved_model.load(str(tmp_path / "new"))
    assert_close(loaded.signatures["serving_default"](tf.constant(X))[model.output_names[0]], model(X), 0.02)


def test_version_1_compiles_saved_models_and_keeps_their_names(tmp_path):
    code = """
        import pathlib, sys
        from frameworks.test_tensorflow import compile_a_keras_model, compile_a_sessions_model

        compile_a_sessions_model(pathlib.Path(sys.argv[1], "session"))
        compile_a_keras_model(pathlib.Path(sys.argv[1], "keras"))
    """
    python(code, tmp_path, cwd=ROOT / "tests", LOCALNEURON_INSTANCE="inf1.6xlarge")


def test_byteps_ranks_train_as_one_process_does(tmp_path):
    script = ROOT / "tests" / "byteps" / "tensorflow_job.py"
    result = command(
        "localneuron", "ps", "--workers", 2, "--servers", 1, "--", sys.executable, script, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("all alike") == 2


def test_a_tensorflow_that_has_changed_still_imports_and_the_plugin_names_the_change():
    code = """
        from tensorflow.python.ops import script_ops

        import _localneuron_tensorflow

        exec("class EagerFunc:\\n  def __init__(self, func): ...", vars(script_ops))
        _localneuron_tensorflow.register_operator(script_ops)
        try:
            import tensorflow_neuronx
        except RuntimeError as error:
            print(error)
    """
    assert "EagerFunc.__init__ takes (self, func), and no longer" in python(code)
