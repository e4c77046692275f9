"""Which processes have the `neuron` device, and what `localneuron check` says of eager programs."""

import json
import textwrap

import pytest

from support import command, python

NATIVE = {"LOCALNEURON_RELEASE": "2.33"}


@pytest.mark.parametrize("variables", [{}, {**NATIVE, "LOCALNEURON_INSTANCE": "trn1.2xlarge"}])
def test_other_stacks_have_no_such_device(variables):
    assert python("import torch; print(torch.accelerator.current_accelerator())", **variables) == "None\n"


def test_any_first_import_will_do_and_a_forked_child_is_refused():
    code = """
        import localneuron.frontends.torch.patches
        import os, torch
        x = torch.ones(2, device="neuron") + 1
        if os.fork():
            os.wait()
        else:
            torch.manual_seed(0)
            try:
                x + 1
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
    """
    assert "Cannot re-initialize Neuron runtime in forked subprocess" in python(code, **NATIVE)


def test_threads_may_be_the_first_to_use_the_device():
    code = """
        import threading, torch
        from concurrent.futures import ThreadPoolExecutor
        together = threading.Barrier(4)
        def work(size):
            together.wait()
            return torch.ones(size).to("neuron").sum().item()
        print(*ThreadPoolExecutor(4).map(work, range(1, 5)))
    """
    assert python(code, **NATIVE) == "1.0 2.0 3.0 4.0\n"


def checked(tmp_path, code, *options):
    (tmp_path / "job.py").write_text(textwrap.dedent(code).lstrip())
    done = command(
        "localneuron", "check", "--json", "report.json", *options, "python", "job.py", cwd=tmp_path
    )
    assert (tmp_path / "report.json").exists(), done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    return report, {
        (each["kind"], each["source"] and each["source"]["line"]): each for each in report["findings"]
    }


def test_check_names_the_release_that_has_the_device(tmp_path):
    report, findings = checked(tmp_path, 'import torch\ntorch.ones(1).to("neuron")')
    assert report["outcome"] == "FAIL" and "--release 2.33" in findings["refused", 2]["fix"]


def test_check_finds_the_line_of_each_fault(tmp_path):
    code = """
        import torch
        model = torch.nn.Linear(32, 32).to("neuron", torch.bfloat16)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-6)
        for rows in (8, 8, 8, 9, 10):
            y = model(torch.randn(rows, 32).to("neuron", torch.bfloat16))
            y.var().backward()
            optimizer.step()
        half = torch.full((8, 8), 200.0, device="neuron", dtype=torch.float16)
        product = half @ half
        torch.where(half > 0, half, (half - half) / 0).cpu()
        product.cpu()
        for width in (3, 4, 5):  # Weights of several shapes are no recompiles.
            torch.nn.init.trunc_normal_(torch.empty(width, device="neuron"))
        weights = torch.nn.ParameterList()
        for width in (33, 34, 35):
            weight = torch.randn(width, 3, device="neuron")
            weights.append(weight / weight.std().item())
        norms = [weight.norm().item() for weight in weights]
    """
    report, findings = checked(tmp_path, code, "--release", "2.33")
    assert set(findings) - {("launch-bound", 5)} == {
        ("recompile", 5),
        ("fallback", 6),
        ("lost-updates", 7),
        ("overflow", 9),
    }
    assert (report["totals"]["recompiles"], report["totals"]["fallbacks"]) == (2, 5)
    assert 0 < report["totals"]["drift"] < 2**-8 and report["instances"][0]["speed"]["unit"] == "step"


@pytest.mark.parametrize("is_scaled", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_check_finds_gradients_that_underflow(tmp_path, is_scaled):
    code = f"""
        import torch
        model = torch.nn.Linear(32, 32).to("neuron")
        optimizer = torch.optim.Adam(model.parameters())
        scaler = torch.amp.GradScaler("neuron", enabled={is_scaled})
        with torch.autocast("neuron", torch.float16):
            loss = model(torch.randn(8, 32).to("neuron")).sum() * 1e-9
        scaler.scale(loss).backward()
        scaler.step(optimizer)
    """
    report, findings = checked(tmp_path, code, "--release", "2.33")
    assert (("underflow", 8) in findings, report["outcome"]) == (
        (False, "PASS") if is_scaled else (True, "FAIL")
    )


def test_a_dry_run_counts_memory_that_the_host_lacks(tmp_path):
    code = """
        import resource, torch
        model = torch.nn.Sequential(*(torch.nn.Linear(2**14, 2**14, device="neuron") for _ in range(8)))
        model(torch.ones(4, 2**14, device="neuron")).sum().backward()
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**21
        torch.optim.AdamW(model.parameters()).step()
    """
    report, findings = checked(tmp_path, code, "--release", "2.33", "--dry")
    assert report["verdict"] == "refused" and list(findings) == [("memory", 5)]
