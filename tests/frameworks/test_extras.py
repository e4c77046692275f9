from support import command

ENVIRONMENT = {}


def test_a_missing_tensorflow_names_its_install_command(tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise ModuleNotFoundError(\"No module named 'tensorflow'\")")
    imported = command("python", "-c", "import tensorflow_neuronx", PYTHONPATH=str(tmp_path))
    ran = command("python", "-m", "localneuron.cli.tf_neuron_check_model", "model", PYTHONPATH=str(tmp_path))
    for result in (imported, ran):
        assert result.returncode and "pip install 'localneuron[tensorflow]'" in result.stderr
    assert "Traceback" not in ran.stderr
