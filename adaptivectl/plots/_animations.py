"""Runs of the mechanical plants as moving pictures."""

import math
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.animation import FuncAnimation, PillowWriter
from matplotlib.axes import Axes

from .._errors import InputError, positive_number
from ..loop import Plant
from ..plants import BallAndBeam, CartPendulum, OmniRobot
from ..results._storage import write_atomically
from ..runs._simulate import Run
from ._style import COLOURS, panels, title

_FRAMES_A_SECOND = 20
_SHORTEST, _LONGEST = 0.2, 8.0  # seconds of animation, by default
_MOST_FRAMES = 3000
_BODY = {"color": "0.25", "linewidth": 2}
_FAINT: Any = {"color": "0.6", "linewidth": 1, "linestyle": ":"}

# A scene draws what stays still, and returns each moving line with its points in every frame.
# Points are complex numbers, so that turning one is a product.
Moving = list[tuple[dict[str, Any], np.ndarray]]
Scene = Callable[[Axes, Any, np.ndarray, np.ndarray | None], Moving]


def _circle(centres: np.ndarray, radius: float) -> np.ndarray:
    return centres[:, None] + radius * np.exp(1j * np.linspace(0, 2 * np.pi, 33))


def _cart_pendulum(ax: Axes, plant: Any, x: np.ndarray, wanted: np.ndarray | None) -> Moving:
    # Out of the normal form, in which w1 = tan(tilt) and z1 = position + asinh(w1).
    cart = x[:, 0] - np.arcsinh(x[:, 2])
    tip = cart + 1j * np.exp(-1j * np.arctan(x[:, 2]))
    outline = np.array([-0.25, 0.25, 0.25 - 0.2j, -0.25 - 0.2j, -0.25])
    ax.plot([min(cart.min(), 0) - 1, max(cart.max(), 0) + 1], [-0.21, -0.21], color="0.6")
    ax.plot([0, 0], [-0.3, 1.1], **_FAINT)
    ax.set(xlabel="position (pendulum lengths)", yticks=[])
    pole = {"color": COLOURS[0], "linewidth": 2.5, "marker": "o", "markersize": 7}
    return [(_BODY, cart[:, None] + outline), (pole, np.column_stack([cart, tip]))]


def _ball_and_beam(ax: Axes, plant: Any, x: np.ndarray, wanted: np.ndarray | None) -> Moving:
    length, radius, turn = float(plant.length), float(plant.radius), np.exp(-1j * x[:, 1])
    ax.plot([length], [-0.03 * length], marker="^", markersize=10, color="0.5")
    ax.update_datalim([(0, -0.15 * length), (0, 0.15 * length)])
    ax.set(xlabel="distance (m)", ylabel="height (m)")

    def on_beam(place: np.ndarray) -> np.ndarray:
        return length + (place - length) * turn[:, None]

    ball = on_beam(_circle(x[:, 0] + 1j * radius, radius))
    moving: Moving = [(_BODY, on_beam(np.array([0, length])))]
    moving += [({"color": COLOURS[0], "linewidth": 3}, ball)]
    if wanted is not None:
        mark = {"color": COLOURS[1], "marker": "^", "markersize": 6}
        moving.append((mark, on_beam(wanted[:, :1] - 0.02j * length)))
    return moving


def _omni_robot(ax: Axes, plant: Any, x: np.ndarray, wanted: np.ndarray | None) -> Moving:
    arm, centre, turn = float(plant.arm), x[:, 0] + 1j * x[:, 1], np.exp(1j * x[:, 2:3])
    if wanted is not None:
        ax.plot(wanted[:, 0], wanted[:, 1], **_FAINT)
    ax.set(xlabel="x (m)", ylabel="y (m)")
    frames = np.arange(len(x))
    trail = centre[np.minimum(frames, frames[:, None])]
    hubs = arm * np.exp(1j * np.radians([30, 150, 270]))
    wheels = [centre[:, None] + turn * hub * np.array([1 - 0.3j, 1 + 0.3j]) for hub in hubs]
    return [
        ({"color": COLOURS[0], "linewidth": 1}, trail),
        (_BODY | {"linewidth": 1}, _circle(centre, 0.9 * arm)),
        ({"color": COLOURS[1]}, centre[:, None] + turn * np.array([0, 0.9 * arm])),
        *((_BODY | {"linewidth": 3}, wheel) for wheel in wheels),
    ]


_SCENES: dict[type, Scene] = {
    CartPendulum: _cart_pendulum,
    BallAndBeam: _ball_and_beam,
    OmniRobot: _omni_robot,
}


def scene_for(plant: Plant) -> Scene:
    for kind, scene in _SCENES.items():
        if isinstance(plant, kind):
            return scene
    names = ", ".join(kind.__name__ for kind in _SCENES)
    raise InputError(f"A {type(plant).__name__} has no animation. These have: {names}.")


class _Animation(FuncAnimation):
    def _repr_html_(self) -> str:
        return self.to_jshtml()


def animate(run: Run, ax: Any = None, *, speed: float | None = None) -> FuncAnimation:
    """Animate a run of the cart-pendulum, the ball and beam or the robot. It plays in Jupyter.

    `speed` is simulated seconds for each second shown. By default it is real time, or as much
    slower or faster as keeps the animation from 0.2 s to 8 s long.
    """
    if not isinstance(run, Run):
        raise InputError(f"run is a {type(run).__name__}. Give what simulate returned.")
    scene, reached = scene_for(run.loop.plant), np.isfinite(run.x).all(axis=1)
    if not reached.any():
        raise InputError("The run ended before its first saved time, so there is nothing to show.")
    t = np.asarray(run.t)[reached]
    span = t[-1] - t[0]
    usual = span / np.clip(span, _SHORTEST, _LONGEST) if span else 1.0
    speed = usual if speed is None else positive_number("speed", speed)
    count = round(span / speed * _FRAMES_A_SECOND) + 1
    if count > _MOST_FRAMES:
        raise InputError(
            f"speed={speed:g} needs {count:,} frames, over {_MOST_FRAMES:,}. Raise it."
        )
    times = np.linspace(t[0], t[-1], count)

    decimals = max(1, 1 - math.floor(math.log10(span or 1)))

    def at_frames(values: Any) -> np.ndarray:
        return np.column_stack([np.interp(times, t, v) for v in np.asarray(values)[reached].T])

    is_new = ax is None
    figure, (ax,) = panels(ax, size=(4.8, 4.0 if scene is _omni_robot else 2.6))
    wanted = at_frames(run["reference"]) if "reference" in run.signals else None
    moving = scene(ax, run.loop.plant, at_frames(run.x), wanted)
    # Drawing every frame's points at first sets limits that hold them all.
    lines = [ax.plot(p.real.ravel(), p.imag.ravel(), **style)[0] for style, p in moving]
    ax.set_aspect("equal", adjustable="datalim")

    def show(frame: int) -> list[Any]:
        for line, (_, points) in zip(lines, moving, strict=True):
            line.set_data(points[frame].real, points[frame].imag)
        title(ax, f"t = {times[frame]:.{decimals}f} s")
        return lines

    show(0)
    if is_new:  # laid out once, which is quicker and keeps the axes from twitching
        figure.draw_without_rendering()
        figure.set_layout_engine(None)
    return _Animation(figure, show, count, interval=1000 / _FRAMES_A_SECOND)


def save_animation(animation: FuncAnimation, path: str | os.PathLike[str]) -> Path:
    """Write an animation as a GIF, in place of any file there."""
    if Path(path).suffix.lower() != ".gif":
        raise InputError(f"path is {path}. Give a .gif file, or use the animation's own `save`.")
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "draft.gif")
        animation.save(draft, PillowWriter(fps=_FRAMES_A_SECOND), dpi=90)
        return write_atomically(path, draft.read_bytes(), overwrite=True)
