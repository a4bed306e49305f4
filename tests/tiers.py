"""Marks for a test that CI runs natively, and that only `make thorough` runs on other engines."""

import pytest


def _on(argument, *others):
    later = (pytest.param(name, marks=pytest.mark.thorough) for name in others)
    return pytest.mark.parametrize(argument, ["native", *later])


each_engine, each_integrator = _on("engine", "xla", "diffrax"), _on("integrator", "diffrax")
