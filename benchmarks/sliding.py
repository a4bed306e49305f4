"""A sliding-mode servo, as a map and a gradient, against a smooth law and against the peers.

The loop is x'' = u + 0.5 sin t - sin x, with u = -k sign(x + x'). Error is a 90th percentile over a
sample of starts in x(3), or in its derivative in k, against adaptivectl at rtol 1e-11. Each peer
has its modes written by hand, and the loosest tolerance at which it is within three times ours.
"""

import functools

import harness  # isort: skip
import heyoka as hy
import jax.numpy as jnp
import numba
import numpy as np

import adaptivectl as ac

GAIN, T1, CHECKED_AT = 2.0, 20.0, 3.0
STARTS = np.random.default_rng(0).uniform(-3, 3, (20_000, 2))
SAMPLE, TOLERANCES, SLACK = STARTS[:256], 10.0 ** -np.arange(3, 13), 3


class Servo(ac.Plant):
    state_names, input_names = ("x", "v"), ("u",)

    def dynamics(self, t, x, u):
        return jnp.array([x[1], u[0] + 0.5 * jnp.sin(t) - jnp.sin(x[0])])


class Sharp(ac.Controller):
    gain: float = GAIN

    def law(self, t, x, state, r):
        return -self.gain * jnp.sign(x[0] + x[1])


class Smooth(Sharp):
    def law(self, t, x, state, r):
        return -self.gain * jnp.tanh((x[0] + x[1]) / 0.1)


SHARP, SMOOTH = ac.ClosedLoop(Servo(), Sharp()), ac.ClosedLoop(Servo(), Smooth())


def our_ends(starts, rtol=1e-6):
    end = {"end": ac.metrics.final("x").between(0, CHECKED_AT)}
    return ac.sweep(SHARP, starts, t1=T1, metrics=end, rtol=rtol)["end"].values


def our_slopes(starts, rtol=1e-6):
    options = {"cost": ac.metrics.final("x"), "wrt": "controller.gain", "per_start": True}
    return ac.gradient(SHARP, starts, t1=CHECKED_AT, rtol=rtol, **options)[1]["controller.gain"]


@numba.njit(fastmath=True, inline="always")
def _drift(t, x, v):
    return v + 0.5 * np.sin(t) - np.sin(x)


@numba.njit(fastmath=True, inline="always")
def _push(t, x, v, mode, gain):
    return -v if mode == 0 else _drift(t, x, v) - v - gain * mode


@numba.njit(fastmath=True)
def _dormand_prince(t, x, v, h, mode, gain):
    a1 = _push(t, x, v, mode, gain)
    v2 = v + h * a1 / 5
    a2 = _push(t + h / 5, x + h * v / 5, v2, mode, gain)
    v3 = v + h * (3 * a1 + 9 * a2) / 40
    a3 = _push(t + 0.3 * h, x + h * (3 * v + 9 * v2) / 40, v3, mode, gain)
    w = 44 / 45, -56 / 15, 32 / 9
    v4 = v + h * (w[0] * a1 + w[1] * a2 + w[2] * a3)
    a4 = _push(t + 0.8 * h, x + h * (w[0] * v + w[1] * v2 + w[2] * v3), v4, mode, gain)
    p = 19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729
    v5 = v + h * (p[0] * a1 + p[1] * a2 + p[2] * a3 + p[3] * a4)
    x5 = x + h * (p[0] * v + p[1] * v2 + p[2] * v3 + p[3] * v4)
    a5 = _push(t + 8 / 9 * h, x5, v5, mode, gain)
    q = 9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656
    v6 = v + h * (q[0] * a1 + q[1] * a2 + q[2] * a3 + q[3] * a4 + q[4] * a5)
    x6 = x + h * (q[0] * v + q[1] * v2 + q[2] * v3 + q[3] * v4 + q[4] * v5)
    a6 = _push(t + h, x6, v6, mode, gain)
    b = 35 / 384, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84
    v7 = v + h * (b[0] * a1 + b[1] * a3 + b[2] * a4 + b[3] * a5 + b[4] * a6)
    x7 = x + h * (b[0] * v + b[1] * v3 + b[2] * v4 + b[3] * v5 + b[4] * v6)
    a7 = _push(t + h, x7, v7, mode, gain)
    e = 71 / 57600, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40
    in_x = e[0] * v + e[1] * v3 + e[2] * v4 + e[3] * v5 + e[4] * v6 + e[5] * v7
    in_v = e[0] * a1 + e[1] * a3 + e[2] * a4 + e[3] * a5 + e[4] * a6 + e[5] * a7
    return x7, v7, h * in_x, h * in_v


@numba.njit(fastmath=True, inline="always")
def _guard(t, x, v, mode, gain):
    return gain - abs(_drift(t, x, v)) if mode == 0 else mode * (x + v)


@numba.njit(fastmath=True)
def with_numba(starts, t1, rtol, gain):
    """Dormand-Prince, with the guard read at each step's end and its zero found by secants."""
    ends = np.empty(len(starts))
    for run in range(len(starts)):
        (x, v), t, h = starts[run], 0.0, 0.01
        mode = np.sign(x + v)
        while t < t1:
            h = min(h, t1 - t)
            x1, v1, in_x, in_v = _dormand_prince(t, x, v, h, mode, gain)
            error = max(abs(in_x) / (0.01 + abs(x1)), abs(in_v) / (0.01 + abs(v1))) / rtol
            if error <= 1:
                taken, after = h, _guard(t + h, x1, v1, mode, gain)
                if after < 0:
                    low, before, high = 0.0, max(_guard(t, x, v, mode, gain), 0.0), h
                    for _ in range(40):
                        share = before / (before - after) if before > 0 else 0.5
                        taken = low + (high - low) * share
                        x1, v1, _, _ = _dormand_prince(t, x, v, taken, mode, gain)
                        here = _guard(t + taken, x1, v1, mode, gain)
                        if abs(here) < rtol:
                            break
                        if here < 0:
                            high, after, before = taken, here, before / 2
                        else:
                            low, before, after = taken, here, after / 2
                    drift = _drift(t + taken, x1, v1)
                    mode = 0.0 if mode != 0 and abs(drift) < gain else np.sign(drift)
                t, x, v = t + taken, x1, v1
            h *= min(5.0, max(0.2, 0.9 * (error + 1e-30) ** -0.2))
        ends[run] = x
    return ends


@functools.cache
def _taylor(rtol):
    x, v = hy.make_vars("x", "v")
    side, free, gain = hy.par[0], hy.par[1], hy.par[2]
    drift = v + 0.5 * hy.sin(hy.time) - hy.sin(x)
    system = [(x, v), (v, -v + free * (drift - gain * side))]
    guard = free * side * (x + v) + (1 - free) * (gain * gain - drift * drift)
    event = hy.t_event(guard, direction=hy.event_direction.negative, cooldown=1e-9)
    return hy.taylor_adaptive(system, [0.0, 0.0], pars=[0.0] * 3, tol=rtol, t_events=[event])


def with_heyoka(starts, t1, rtol, gain):
    """Each run stops at its events, where Python sets the next mode."""
    taylor, ends = _taylor(rtol), np.empty(len(starts))
    for run, start in enumerate(starts):
        taylor.state[:], taylor.time, taylor.pars[:] = start, 0.0, (np.sign(start.sum()), 1, gain)
        taylor.reset_cooldowns()
        while taylor.propagate_until(t1)[0] != hy.taylor_outcome.time_limit:
            drift = taylor.state[1] + 0.5 * np.sin(taylor.time) - np.sin(taylor.state[0])
            taylor.pars[:2] = np.sign(drift), not (taylor.pars[1] and abs(drift) < gain)
        ends[run] = taylor.state[0]
    return ends


def differences(peer, starts, rtol):
    """No peer has a derivative that is right across a switch."""
    step = rtol ** (1 / 3)
    ahead, behind = (peer(starts, CHECKED_AT, rtol, GAIN + k * step) for k in (1, -1))
    return (ahead - behind) / (2 * step)


def rows(task, ours, checked, timed, own_runs):
    exact = ours(SAMPLE, 1e-11)

    def error(values):
        return np.percentile(abs(values - exact), 90) / np.sqrt(np.mean(exact**2))

    errors, runs = {"adaptivectl": error(ours(SAMPLE))}, dict(own_runs)
    for name, peer in {"Numba": with_numba, "heyoka": with_heyoka}.items():
        for rtol in TOLERANCES:
            errors[name] = error(checked(peer, SAMPLE, rtol))
            if errors[name] <= SLACK * errors["adaptivectl"]:
                break
        runs[name] = functools.partial(timed, peer, STARTS, rtol)
    timings = harness.race(runs, rounds=3, budget=2)
    own = timings["adaptivectl"].best
    for name, timing in timings.items():
        found = f"{errors[name]:.0e}" if name in errors else ""
        yield task, name, f"{len(STARTS) / timing.best:,.0f}", found, f"{timing.best / own:.2f}"


if __name__ == "__main__":
    maps = {
        name: functools.partial(ac.region_of_attraction, loop, STARTS, t1=T1)
        for name, loop in (("adaptivectl", SHARP), ("adaptivectl, smooth law", SMOOTH))
    }
    table = [
        *rows(
            "map",
            our_ends,
            lambda peer, starts, rtol: peer(starts, CHECKED_AT, rtol, GAIN),
            lambda peer, starts, rtol: peer(starts, T1, rtol, GAIN),
            maps,
        ),
        *rows(
            "gradient",
            our_slopes,
            differences,
            differences,
            {"adaptivectl": lambda: our_slopes(STARTS)},
        ),
    ]
    print(harness.machine(), end="\n\n")
    header = "Task", "Method", "Starts a second", "Error", "adaptivectl is faster by"
    harness.print_table(header, table)
