import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import adaptivectl as ac

NAMESPACES = ["plants", "controllers", "adaptation", "waveforms", "metrics", "plots"]
NAMESPACES += ["analysis", "studies", "tuning"]


@pytest.mark.parametrize("namespace", [None, *NAMESPACES])
def test_every_public_name_imports_and_is_in_the_reference(namespace):
    module = getattr(ac, namespace) if namespace else ac
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text()
    assert all(getattr(module, name) is not None for name in module.__all__)
    assert set(module.__all__) - set(re.findall(r"`(?:\w+\.)?(\w+)", reference)) == set()


@pytest.mark.parametrize(
    ("imports", "setting", "expected"),
    [
        ("adaptivectl, jax", None, "float64"),
        ("jax, adaptivectl", None, "float64"),
        ("jax, adaptivectl", "0", "float32"),
    ],
)
def test_float64_is_the_default_unless_the_user_chose(imports, setting, expected):
    env = {name: value for name, value in os.environ.items() if name != "JAX_ENABLE_X64"}
    env |= {"JAX_ENABLE_X64": setting} if setting else {}
    code = f"import {imports}; print(jax.numpy.result_type(float))"
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=env, text=True).strip()
        == expected
    )
