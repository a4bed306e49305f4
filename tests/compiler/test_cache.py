import subprocess
import sys

import equinox as eqx
import numpy as np
import pytest
from models import autonomous

import adaptivectl as ac
from adaptivectl.compiler.targets import _cache
from adaptivectl.compiler.targets._fingerprint import fingerprint
from adaptivectl.engine.backends import _batch


def test_code_is_reused_unless_the_model_is_edited_or_the_entry_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("ADAPTIVECTL_CACHE", str(tmp_path))
    compiled, compile_code = [], _cache.object_code
    monkeypatch.setattr(_cache, "object_code", lambda *a: compiled.append(a) or compile_code(*a))

    def end(rate):
        # A new class each time, as in a new process.
        loop = autonomous(lambda x: 0 * x + rate)
        return ac.sweep(loop, t1=1, metrics={"end": ac.metrics.final("x1")})["end"].item()

    assert (end(2.0), end(2.0), len(compiled)) == pytest.approx((2, 2, 1))
    assert (end(3.0), len(compiled)) == pytest.approx((3, 2))
    for entry in [*tmp_path.glob("*.kernel"), *tmp_path.glob("*.model")]:
        entry.write_bytes(entry.read_bytes()[:-100])
    assert (end(2.0), len(compiled)) == pytest.approx((2, 3))


def test_a_kernel_is_found_without_tracing_and_takes_new_numbers(tmp_path, monkeypatch):
    def end(pole):
        _batch._compile.cache_clear()
        loop = ac.ClosedLoop(ac.plants.StateSpace(a=-pole, b=1))
        return ac.sweep(loop, [[1.0]], t1=1, metrics={"end": ac.metrics.final("x1")})["end"].item()

    monkeypatch.setenv("ADAPTIVECTL_CACHE", str(tmp_path))
    assert end(1) == pytest.approx(np.exp(-1))
    monkeypatch.setattr(_batch, "Program", None)
    assert end(2) == pytest.approx(np.exp(-2))


def test_a_fingerprint_tells_structure_apart_and_vouches_for_no_untraced_code():
    table = ac.waveforms.Table
    same = table([0, 1], [0, 1]), table([0, 2], [5, 1])
    others = table([0, 1], [0, 1], "hold"), table([0, 1, 2], [0, 1, 2]), ac.waveforms.Step()
    assert len(set(map(fingerprint, same))) == 1
    assert len(set(map(fingerprint, same + others)) - {None}) == 4

    class Own(eqx.Module):
        pass

    for unknown in (Own(), ac.waveforms.Function(lambda t: t), object()):
        assert fingerprint(unknown) is None


@pytest.mark.thorough
def test_another_process_finds_a_users_model_but_not_after_an_edit(tmp_path, monkeypatch):
    script = """
import sys
import adaptivectl as ac
from adaptivectl.engine.backends import _batch

class Own(ac.Plant):
    state_names, input_names = ("x",), ()

    def dynamics(self, t, x, u):
        return 0 * x + float(sys.argv[1])

if sys.argv[2] == "known":
    _batch.Program = None
print(ac.sweep(ac.ClosedLoop(Own()), t1=1, metrics={"end": ac.metrics.final("x")})["end"].item())
"""
    monkeypatch.setenv("ADAPTIVECTL_CACHE", str(tmp_path))
    for rate, state in (("2", "new"), ("2", "known"), ("3", "new")):
        printed = subprocess.check_output([sys.executable, "-c", script, rate, state])
        assert float(printed) == pytest.approx(float(rate))
