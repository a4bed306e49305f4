"""The experiments of the robot's and the aircraft's papers, as loops."""

import math
from typing import Any, Literal

from .._errors import unknown
from ..controllers import (
    AircraftLaw,
    RobotLaw,
    morphing_aircraft_law,
    omni_robot_disturbance,
    omni_robot_law,
)
from ..loop import ClosedLoop, Hardware
from ..loop.waveforms import Sine
from ..plants import DeltoidPath, LissajousPath, MorphingAircraft, OmniRobot

_PATHS = {"deltoid": DeltoidPath, "lissajous": LissajousPath}
_SWITCHING_LAWS = ("integral-sign", "constant-rate", "exponential")


def omni_robot_loop(
    variant: RobotLaw = "published",
    *,
    path: Literal["deltoid", "lissajous"] = "deltoid",
    mismatch: Any = 1.0,
    hardware: Hardware | None = None,
) -> ClosedLoop:
    """The disturbed robot under `omni_robot_law(variant)`. One lap of the path takes 10 s.

    It starts at rest, (-0.1, -0.05, 0.1) off the path. `mismatch` multiplies its mass, inertia
    and friction. With no `hardware`, the laws that switch are sampled every 0.1 ms.
    """
    if path not in _PATHS:
        raise unknown("path", path, _PATHS)
    if hardware is None:
        hardware = Hardware(sample_time=1e-4 if variant in _SWITCHING_LAWS else None)
    start = (0.9 if path == "deltoid" else -0.1, -0.05, 0.1)
    robot = OmniRobot(mismatch=mismatch, disturbance=omni_robot_disturbance(), start=start)
    return ClosedLoop(robot, omni_robot_law(variant), _PATHS[path](), hardware=hardware)


def morphing_aircraft_loop(
    variant: AircraftLaw = "RLAC", *, case: int = 1, hardware: Hardware | None = None
) -> ClosedLoop:
    """`MorphingAircraft.case(case)` under `morphing_aircraft_law(variant)`. Run it for 20 s.

    The reference, in degrees, is (10 + 3 sin(t / 2), 0, 10 sin(t / 2)).
    """
    three, ten = math.radians(3), math.radians(10)
    reference = Sine([three, 0, ten], frequency=0.5, offset=[ten, 0, 0])
    plant, law = MorphingAircraft.case(case), morphing_aircraft_law(variant)
    return ClosedLoop(plant, law, reference, hardware=hardware or Hardware())
