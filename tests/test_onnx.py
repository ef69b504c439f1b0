"""The export to ONNX. The conversions themselves are in `onnx_*cases.py`."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest
from test_package import HAS_ONNX


@pytest.mark.skipif(not HAS_ONNX, reason="jax2onnx is not installed")
def test_conversions_in_a_process_of_their_own(request):
    cases = sorted(Path(__file__).parent.glob("onnx_*cases.py"))
    tier = ["--quick"] if request.config.getoption("quick") else []
    command = [sys.executable, "-m", "pytest", *cases, "-q", "--disable-warnings", *tier]
    run = subprocess.run([*command, "-p", "no:cacheprovider"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_without_the_extra_the_import_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax2onnx", None)
    monkeypatch.delitem(sys.modules, "jaxpool.onnx", raising=False)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'jaxpool\[onnx\]'"):
        importlib.import_module("jaxpool.onnx")


@pytest.mark.skipif(not HAS_ONNX, reason="jax2onnx is not installed")
@pytest.mark.parametrize("version", ["0.17.1", "0.21.0", "0.200.0"])
def test_another_version_of_the_converter_is_refused_at_import(version, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
    monkeypatch.delitem(sys.modules, "jaxpool.onnx", raising=False)
    with pytest.raises(ImportError, match=rf"found {version}.*pip install 'jax2onnx==0\.20\.\*'"):
        importlib.import_module("jaxpool.onnx")
