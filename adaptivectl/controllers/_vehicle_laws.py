"""The laws of the robot's and the aircraft's papers, ready made."""

import math
from collections.abc import Callable
from typing import Literal, get_args

from .._errors import unknown
from ..adaptation import (
    ActorCritic,
    BoundEstimator,
    EffectivenessEstimator,
    Estimator,
    GaussianNetwork,
    NetworkEstimator,
    SigmaModification,
)
from ..loop import Controller, Waveform
from ..loop.waveforms import Sine
from ..plants import MorphingAircraft, OmniRobot
from ._dynamic_surface import DynamicSurface
from ._integral_sliding_mode import CoefficientNetworks, IntegralSlidingMode, ReachingLaw

RobotLaw = Literal[
    "exact", "fixed", "published", "measured", "integral-sign", "constant-rate", "exponential"
]
AircraftLaw = Literal["RLAC", "FROZEN", "RLAC-E", "NNAC", "AFTC"]


def omni_robot_disturbance() -> Waveform:
    """0.2 (sin 2t, cos 3t, sin t): what acts on the robot in every ready-made loop."""
    return Sine(0.2, frequency=[2, 3, 1], phase=[0, math.pi / 2, 0])


def omni_robot_law(variant: RobotLaw = "published") -> Controller:
    """A sliding-mode law for `OmniRobot()`, with its paper's gains.

    - "exact": the model's coefficients, and the disturbance is known (eq. 8).
    - "fixed": the model's coefficients alone.
    - "published": networks taught by the model, and the disturbance is known (eq. 23).
    - "measured": networks taught by a velocity observer. It can be built; the last cannot.
    - "integral-sign", "constant-rate", "exponential": baselines that switch, and need sampling.
    """
    if variant not in get_args(RobotLaw):
        raise unknown("robot law", variant, get_args(RobotLaw))
    model, kappa = OmniRobot(), (15, 15, 8)
    if variant in ("constant-rate", "exponential"):
        return ReachingLaw(model, kappa=kappa if variant == "exponential" else (0, 0, 0))
    networks = {"published": CoefficientNetworks(observer=None), "measured": CoefficientNetworks()}
    return IntegralSlidingMode(
        model,
        networks.get(variant),
        omni_robot_disturbance() if variant in ("exact", "published") else None,
        kappa=kappa,
        boundary=None if variant == "integral-sign" else 0.15,
    )


def morphing_aircraft_law(variant: AircraftLaw = "RLAC") -> DynamicSurface:
    """Dynamic-surface control of `MorphingAircraft()`, with one of five sets of estimators.

    - "RLAC": the paper's actor-critics and bounds. "FROZEN": its bounds alone.
    - "RLAC-E": RLAC with the actors taught by the tracking error, and little leakage.
    - "NNAC": networks under the sigma-modified Lyapunov rule.
    - "AFTC": bounds with little leakage, and an estimate of the actuators' effectiveness.

    The last three are our own, tuned for the least IAE over cases 1 and 4.
    """
    if variant not in get_args(AircraftLaw):
        raise unknown("aircraft law", variant, get_args(AircraftLaw))
    outer, inner = (_ESTIMATORS[variant](stage) for stage in (0, 1))
    if variant in ("NNAC", "AFTC"):
        return DynamicSurface(MorphingAircraft(), outer, inner, gains=(4.5, 7.5, 12), power=1)
    return DynamicSurface(MorphingAircraft(), outer, inner)


# For the outer and the inner stage. The paper multiplies each leakage by its learning rate.
_ACTOR_RATES, _CRITIC_RATES = (10, 1), (5, 0.5)
_CRITIC_LEAKAGES, _SMALL_LEAKAGES = (0.5, 0.1), (0.001, 0.01)


def _leak(rate: float, leakage: float) -> tuple[SigmaModification]:
    return (SigmaModification(rate * leakage),)


def _features(stage: int) -> GaussianNetwork:
    inputs = 3 * (stage + 1)
    middle, width = [math.radians(10), 0, 0, 0, 0, 0], [0.2, 0.2, 0.2, 0.5, 0.5, 0.5]
    return GaussianNetwork.star(middle[:inputs], width[:inputs])


def _frozen(stage: int) -> dict[str, Estimator]:
    return {"bound": BoundEstimator(10, modifications=_leak(10, 10))}


def _actor_critic(stage: int, leakage: float, error_gain: float | None) -> dict[str, Estimator]:
    learner = ActorCritic(
        _features(stage),
        _ACTOR_RATES[stage],
        _CRITIC_RATES[stage],
        error_gain,
        actor_modifications=_leak(_ACTOR_RATES[stage], leakage),
        critic_modifications=_leak(_CRITIC_RATES[stage], _CRITIC_LEAKAGES[stage]),
    )
    return _frozen(stage) | {"learner": learner}


def _network(stage: int) -> dict[str, Estimator]:
    rate, error_gain = _ACTOR_RATES[stage], (0.03, 30)[stage]
    leak = _leak(rate, _SMALL_LEAKAGES[stage])
    return {"learner": NetworkEstimator(rate * error_gain, _features(stage), modifications=leak)}


def _fault_tolerant(stage: int) -> dict[str, Estimator]:
    rate = (1, 10)[stage]
    estimators: dict[str, Estimator] = {
        "bound": BoundEstimator(rate, modifications=_leak(rate, 0.01))
    }
    if stage == 1:
        estimators["effectiveness"] = EffectivenessEstimator(0.1, modifications=_leak(0.1, 0.001))
    return estimators


_ESTIMATORS: dict[str, Callable[[int], dict[str, Estimator]]] = {
    "RLAC": lambda stage: _actor_critic(stage, 8, None),
    "FROZEN": _frozen,
    "RLAC-E": lambda stage: _actor_critic(stage, _SMALL_LEAKAGES[stage], (1, 30)[stage]),
    "NNAC": _network,
    "AFTC": _fault_tolerant,
}
