"""The shipped studies show what the docs say of them."""

import pytest

import adaptivectl as ac

pytestmark = pytest.mark.thorough


def test_rohrs_loop_blows_up_just_after_twenty_seconds():
    study = ac.load_study("rohrs")
    table = ac.sweep(study.loop, t1=study.arguments("simulate")["t1"], escape=1000)
    assert table["outcome"].item() == ac.Outcome.DIVERGED
    assert 20 < table["end_time"].item() < 21


def test_saturation_shrinks_the_wing_rock_region():
    roa = ac.load_study("wing-rock").run("roa")
    tight, middle, loose = (roa["outcome"] == ac.Outcome.CONVERGED).sum(["roll", "rate"]).values
    assert 0 < tight < middle < loose


def test_the_neuron_works_in_a_band_of_learning_rates():
    over = {"hardware.sample_time": [0.01, 0.1], "controller.eta": [1, 3, 10, 100, 500]}
    roa = ac.load_study("sampling-and-noise").run("roa", over=over)
    works = (roa["outcome"] == ac.Outcome.CONVERGED).all("start").values
    assert works.astype(int).tolist() == [[0, 1, 1, 1, 0], [0, 1, 1, 0, 0]]
