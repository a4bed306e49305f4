import pytest
from models import autonomous

import adaptivectl as ac
from adaptivectl.compiler.targets import _cache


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
    for entry in tmp_path.glob("*.kernel"):
        entry.write_bytes(entry.read_bytes()[:-100])
    assert (end(2.0), len(compiled)) == pytest.approx((2, 3))
