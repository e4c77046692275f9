import re
import runpy
from pathlib import Path

GUIDE = Path(__file__).parents[2] / "docs" / "inference.md"


def test_the_guides_examples_run_in_order(tmp_path, monkeypatch):
    """They check their own results."""
    monkeypatch.chdir(tmp_path)
    text = GUIDE.read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert len(blocks) == text.count("```python") > 0
    script = tmp_path / "guide.py"  # TorchScript reads a function's source from its file.
    script.write_text("\n".join(blocks))
    runpy.run_path(str(script))
