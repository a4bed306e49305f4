"""Section 3 of the omnidirectional robot's paper: figures 5 to 10, and the numbers in its text."""

from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Array
from matplotlib.figure import Figure

from ..controllers import RobotLaw
from ..loop import ClosedLoop, Hardware, Snapshot, metrics
from ..plots._style import legend, panels, title
from ..runs._simulate import Run, simulate
from ..runs._sweep import sweep
from ._comparison import Claim, Comparison, Table
from ._vehicle_loops import omni_robot_loop

_TITLE = "Application of Improved Sliding Mode and Artificial Neural Networks in Robot Control"
_LAP, _STEADY_FROM, _SAMPLE_TIME = 10.0, 3.0, 1e-4
# An odd number of samples apart, so that a signal which flips every sample is seen to flip.
_SHOWN = np.arange(0, 100_000, 11) * _SAMPLE_TIME
_NOISE = 0.0005
_READINGS = {
    "none": 0.0,
    "deviation": _NOISE,
    "variance": _NOISE**0.5,
    "power": (_NOISE / _SAMPLE_TIME) ** 0.5,
}
_BASELINES: tuple[RobotLaw, ...] = ("integral-sign", "constant-rate", "exponential")
_TRACKING = 0.01  # an RMS error, in metres, that would just show in the paper's figures
# Rise time, settling time and overshoot.
_PUBLISHED = {"x": (0.0710, 0.0978, 0.0040), "y": (0.0646, 0.0902, 0.0042)}
_WANTED: dict[str, Any] = {
    "color": "0.2",
    "linestyle": "--",
    "linewidth": 1.0,
    "label": "reference",
}


def _planar_error(now: Snapshot) -> Array:
    return now["error"][:2]


_STEADY = {
    "rms": metrics.rms(_planar_error).between(_STEADY_FROM),
    "variation": metrics.total_variation("u").between(_STEADY_FROM) * (1 / (_LAP - _STEADY_FROM)),
    "amplitude": metrics.peak("u").between(_STEADY_FROM),
}


def _transient(axis: str) -> dict[str, metrics.Metric]:
    error = f"error[{'xy'.index(axis)}]"
    return {
        f"rise {axis}": metrics.rise_time(error),
        f"settling {axis}": metrics.settling_time(error),
        f"overshoot {axis}": metrics.overshoot(error),
        f"steady {axis}": metrics.steady_error(error),
    }


def _sampled(law: RobotLaw) -> ClosedLoop:
    return omni_robot_loop(law, hardware=Hardware(sample_time=_SAMPLE_TIME))


def reproduce() -> Comparison:
    hardware = Hardware(sample_time=_SAMPLE_TIME, noise=_NOISE)
    noisy = {
        "deltoid": omni_robot_loop(hardware=hardware),
        "Lissajous": omni_robot_loop(path="lissajous", hardware=hardware),
    }
    over = {"hardware.noise": list(_READINGS.values())}
    surface = {"surface": metrics.peak("s").between(0.5)}
    wanted = {
        "deltoid": _STEADY | _transient("x") | _transient("y") | surface,
        "Lissajous": _STEADY,
    }
    noise = {
        path: sweep(loop, t1=_LAP, over=over, metrics=wanted[path]).squeeze()
        for path, loop in noisy.items()
    }
    laws = {"published": noise["deltoid"].isel({"hardware.noise": 0})} | {
        law: sweep(_sampled(law), t1=_LAP, metrics=_STEADY | _transient("x")).squeeze()
        for law in _BASELINES
    }

    quiet = noisy["deltoid"].with_parameters({"hardware.noise": 0})
    loops = (quiet, _sampled("constant-rate"), _sampled("exponential"), *noisy.values())
    run, constant, exponential, deltoid, lissajous = (
        simulate(loop, t1=_LAP, ts=_SHOWN) for loop in loops
    )
    figures = {
        "figure-05": _response(run),
        "figure-06": _inputs(
            {"published law": run, "constant rate": constant, "exponential": exponential}
        ),
        "figure-07": _surface(run),
        "figure-08": _path(run, "Figure 8. The deltoid, with no noise"),
        "figure-09": _path(deltoid, f"Figure 9. The deltoid, with noise of deviation {_NOISE}"),
        "figure-10": _path(
            lissajous, f"Figure 10. The Lissajous path, with noise of deviation {_NOISE}"
        ),
    }
    claims = [*_response_claims(laws["published"]), *_chattering_claims(laws)]
    tables = {"laws": _law_table(laws), "noise": _noise_table(noise), "mismatch": _mismatch_table()}
    return Comparison(_TITLE, [*claims, *_noise_claims(noise)], figures, tables)


def _response_claims(found: xr.Dataset) -> list[Claim]:
    claims = []
    for axis, (rise, settling, overshoot) in _PUBLISHED.items():
        rows: dict[str, tuple[str, float, dict[str, Any], str]] = {
            "rise": ("Rise time (s)", rise, {"share": 0.1}, "The paper gives no start."),
            "settling": (
                "Settling time (s)",
                settling,
                {"share": 0.1},
                "We take a band of 2%. The surface's slower pole is at -4.9 1/s.",
            ),
            "overshoot": (
                "Overshoot (%)",
                overshoot,
                {"margin": 1},
                "The error's integral starts and ends at zero, so the error must change sign.",
            ),
            "steady": ("Steady error (m)", 0, {"margin": 5e-5}, ""),
        }
        for key, (name, published, within, note) in rows.items():
            quantity, ours = f"{name} in {axis}", found[f"{key} {axis}"]
            claims.append(Claim.near("Figure 5", quantity, published, ours, note=note, **within))
    return claims


def _chattering_claims(laws: dict[str, xr.Dataset]) -> list[Claim]:
    smooth, claims = laws["published"], []
    for key, quantity, share in (
        ("variation", "Total variation of the inputs a second", 0.01),
        ("amplitude", "Amplitude of the inputs", 0.1),
    ):
        least = min(float(laws[law][key]) for law in ("constant-rate", "exponential"))
        claims.append(
            Claim.that(
                "Figure 6",
                f"{quantity}, from {_STEADY_FROM:g} s on",
                "far below the sign laws'",
                f"{float(smooth[key]):.3g} against {least:.3g} or more",
                holds=smooth[key] < share * least,
                criterion=f"under {share:.0%} of both sign laws'",
            )
        )
    surface = Claim.that(
        "Figure 7",
        "Largest sliding variable from 0.5 s on",
        "about 0",
        smooth["surface"],
        holds=smooth["surface"] < 0.15,
        criterion="inside the boundary layer, 0.15",
    )
    return [*claims, surface]


def _noise_claims(noise: dict[str, xr.Dataset]) -> list[Claim]:
    cases = [
        ("Figure 8", "deltoid", "none"),
        *(("Figure 9", "deltoid", reading) for reading in ("deviation", "power")),
        *(("Figure 10", "Lissajous", reading) for reading in ("deviation", "power")),
    ]
    claims = []
    for source, path, reading in cases:
        deviation = _READINGS[reading]
        rms = float(noise[path]["rms"].sel({"hardware.noise": deviation}))
        note = f"Read as a {reading}, the paper's {_NOISE} gives a deviation of {deviation:.3g}."
        if reading == "deviation":
            note = f"The paper calls its {_NOISE} a power. This reads it as a standard deviation."
        claims.append(
            Claim.that(
                source,
                f"RMS error on the {path} path (m); noise: {reading}",
                "tracks closely",
                rms,
                holds=rms < _TRACKING,
                criterion=f"under {_TRACKING:g} m",
                note=note if deviation else "",
            )
        )
    return claims


def _law_table(laws: dict[str, xr.Dataset]) -> Table:
    headings = {
        "variation": "Total variation of u a second",
        "amplitude": "Steady amplitude of u",
        "rms": "RMS error (m)",
        "rise x": "Rise (s)",
        "settling x": "Settling (s)",
        "overshoot x": "Overshoot (%)",
    }
    rows = [[law, *(float(found[key]) for key in headings)] for law, found in laws.items()]
    caption = "The published law and the sign laws on the deltoid, sampled every 0.1 ms"
    return Table(caption, ["Law", *headings.values()], rows)


def _noise_table(noise: dict[str, xr.Dataset]) -> Table:
    rows = [
        [path, reading, deviation, float(found["rms"][k]), float(found["variation"][k])]
        for path, found in noise.items()
        for k, (reading, deviation) in enumerate(_READINGS.items())
    ]
    columns = ["Path", "Reading", "Deviation", "RMS error (m)", "Total variation of u a second"]
    return Table(f"The published law under each reading of a noise of {_NOISE}", columns, rows)


def _mismatch_table() -> Table:
    rows = []
    laws: tuple[RobotLaw, ...] = ("fixed", "published", "measured")
    for law in laws:
        found = sweep(
            omni_robot_loop(law),
            t1=_LAP,
            over={"plant.mismatch": [1, 1.5]},
            metrics={"rms": _STEADY["rms"]},
            rtol=1e-9,
            atol=1e-13,
        )
        rows.append([law, *found["rms"].values.ravel()])
    caption = "RMS error (m) on the deltoid, in continuous time. Not in the paper"
    return Table(caption, ["Law", "Nominal robot", "50% more mass, inertia and friction"], rows)


def _response(run: Run) -> Figure:
    figure, axes = panels(None, 4, columns=2, size=(4.6, 2.6))
    early = _SHOWN <= 1
    for k, (axis, (_, settling, _)) in enumerate(_PUBLISHED.items()):
        whole, start = axes[k], axes[k + 2]
        whole.plot(run.t, run[axis], label="robot")
        whole.plot(run.t, run["reference"][:, k], **_WANTED)
        whole.set(xlabel="time (s)", ylabel=f"{axis} (m)")
        start.plot(_SHOWN[early], 1000 * np.asarray(run["error"])[early, k])
        start.axvline(settling, color="0.2", linestyle=":", label="published settling time")
        start.set(xlabel="time (s)", ylabel=f"error in {axis} (mm)")
        legend(whole)
        legend(start, loc="lower right")
    figure.suptitle("Figure 5. The response on the deltoid")
    return figure


def _inputs(runs: dict[str, Run]) -> Figure:
    figure, axes = panels(None, 2 * len(runs), columns=len(runs), size=(3.6, 2.6))
    windows = (_SHOWN <= 0.2, _SHOWN >= 0.2)
    for row, shown in enumerate(windows):
        for column, (name, run) in enumerate(runs.items()):
            ax = axes[row * len(runs) + column]
            lines = ax.plot(
                _SHOWN[shown], np.asarray(run.u)[shown], linewidth=0.8, label=["u1", "u2", "u3"]
            )
            ax.set(xlabel="time (s)", ylabel="wheel input")
            title(ax, name)
    legend(figure, lines)
    figure.suptitle("Figure 6. The inputs, in the first 0.2 s and after")
    return figure


def _surface(run: Run) -> Figure:
    figure, axes = panels(None, 2, size=(4.6, 3.0))
    for ax, shown in zip(axes, (_SHOWN <= 0.2, _SHOWN >= 0.2), strict=True):
        lines = ax.plot(_SHOWN[shown], np.asarray(run["s"])[shown], label=["s1", "s2", "s3"])
        ax.set(xlabel="time (s)", ylabel="s (m/s or rad/s)")
    legend(figure, lines)
    figure.suptitle("Figure 7. The sliding variables, in the first 0.2 s and after")
    return figure


def _path(run: Run, caption: str) -> Figure:
    figure, (plane, error) = panels(None, 2, size=(4.2, 3.8))
    plane.plot(run["x"], run["y"], label="robot")
    plane.plot(*run["reference"][:, :2].T, **_WANTED)
    plane.set(xlabel="x (m)", ylabel="y (m)", aspect="equal")
    error.semilogy(run.t, np.hypot(*np.asarray(run["error"])[:, :2].T), linewidth=0.8)
    error.set(xlabel="time (s)", ylabel="distance from the reference (m)")
    legend(figure)
    figure.suptitle(caption)
    return figure
