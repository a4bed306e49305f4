"""Ctrl-C ends the call, and the work behind it."""

import _thread
import threading
import time

import pytest
from models import SecondOrder

import adaptivectl as ac

ENDLESS = ac.ClosedLoop(SecondOrder(damping=0))
CALLS = {
    "simulate": lambda t1: ac.simulate(ENDLESS, [1, 0], t1=t1),
    "xla": lambda t1: ac.sweep(ENDLESS, [[1, 0]] * 99, t1=t1, engine="xla"),
    "diffrax": lambda t1: ac.sweep(ENDLESS, [[1, 0]] * 99, t1=t1, engine="diffrax"),
    "reverse": lambda t1: ac.gradient(
        ENDLESS, [1, 0], t1=t1, cost=ac.metrics.ise(), wrt="position", mode="reverse"
    ),
}


def is_idle(_):
    began = time.process_time()
    time.sleep(0.2)
    return time.process_time() - began < 0.02


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.slow
def test_an_interrupt_stops_a_run_that_would_take_minutes(name):
    CALLS[name](1.0)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        CALLS[name](1e8)
    assert any(map(is_idle, range(100)))
