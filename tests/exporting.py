"""Builds exported C and runs it from Python, and holds a loop for every shipped law."""

import ctypes
import inspect
import subprocess
from typing import get_args

import jax
import numpy as np
from scipy.integrate import solve_ivp

import adaptivectl as ac
from adaptivectl import adaptation, controllers, plants
from adaptivectl.export._interface import Interface
from adaptivectl.export._law import Law
from adaptivectl.export._program import Program
from adaptivectl.export._source import Source

FLAGS = ["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wdouble-promotion", "-Wshadow", "-Werror"]
SHIM = """
#include "controller.c"
static controller_state state;
static controller_parameters parameters;
void begin(const controller_real *y, const controller_real *r)
{{ parameters = controller_defaults; controller_init(&state, &parameters, y, r); }}
void advance(const controller_real *y, const controller_real *r, controller_real *u)
{{ controller_step(&state, &parameters, y, r, u); }}
unsigned long *skipped = &state.skipped;
{pointers}
"""


def sampled(plant, law, reference=None, sample_time=0.01, **hardware):
    hardware = ac.Hardware(sample_time=sample_time, **hardware)
    return ac.ClosedLoop(plant, law, reference, hardware=hardware)


def build(folder, *arguments):
    done = subprocess.run(["cc", *FLAGS, *arguments, "-lm"], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


class Compiled:
    """A law's C, without the test vectors, which need a simulation.

    `state` and `parameters` are views of the C's own structs, by member.
    """

    def __init__(
        self, loop, folder, precision="float64", reference_from="caller", fixed=(), level=0
    ):
        self.law = Law(loop, precision, reference_from)
        self.interface = interface = Interface(Program(self.law, fixed), "controller")
        files = Source(interface).files
        self.header, self.code = files.values()
        members = [("state", m) for m in interface.state]
        members += [("parameters", m) for m in interface.parameters]
        pointers = (f"void *at{k} = &{owner}.{m.name};" for k, (owner, m) in enumerate(members))
        folder.mkdir(exist_ok=True)
        for name, text in {**files, "shim.c": SHIM.format(pointers="\n".join(pointers))}.items():
            (folder / name).write_text(text)
        build(folder, f"-O{level}", "-shared", "-fPIC", "shim.c", "-o", "law.so")
        self.library, self.state, self.parameters = ctypes.CDLL(folder / "law.so"), {}, {}
        pointer = ctypes.POINTER(np.ctypeslib.as_ctypes_type(self.law.real))
        for k, (owner, m) in enumerate(members):
            view = np.ctypeslib.as_array(pointer.in_dll(self.library, f"at{k}"), [m.nodes.size])
            getattr(self, owner)[m.name] = view.reshape(m.nodes.shape)

    def _call(self, function, *values):
        arrays = [np.array(value, self.law.real).ravel() for value in values]
        function(*(array.ctypes.data_as(ctypes.c_void_p) for array in arrays))
        return arrays[-1]

    def init(self, measured, reference=()):
        self._call(self.library.begin, measured, reference)
        return self

    def step(self, measured, reference=()):
        return self._call(
            self.library.advance, measured, reference, self.interface.program.command.size * [0]
        )

    @property
    def skipped(self):
        return ctypes.POINTER(ctypes.c_ulong).in_dll(self.library, "skipped")[0]

    def reference_at(self, t):
        count, reference = len(self.interface.signals["reference"]), self.law.loop.reference
        orders = range(count // max(self.law.references, 1))
        return np.ravel([reference.derivative(t, order) for order in orders])


def in_closed_loop(loop, x0, samples, command):
    """The plant's states and the commands, with SciPy between the calls of `command(t, y)`."""
    period, x = float(loop.hardware.sample_time), np.array(x0, float)
    rate = jax.jit(lambda t, x, u: loop.plant.dynamics(t, x, loop.hardware.demand(u)))
    outputs, states, commands = jax.jit(lambda t, x: loop.plant.measure(t, x, None)), [], []
    for t in np.arange(samples) * period:
        states.append(x)
        commands.append(command(t, np.asarray(outputs(t, x))))
        options = {"args": (commands[-1],), "rtol": 1e-13, "atol": 1e-15, "first_step": period / 2}
        x = solve_ivp(rate, (t, t + period), x, "DOP853", **options).y[:, -1]
    return np.array(states), np.array(commands)


def _chain(law, order=2, reference=None, **hardware):
    return sampled(plants.IntegratorChain(order), law, reference, **hardware), [0.4, -0.2, 0.1][
        :order
    ]


def _model_reference(kind, features=None, modifications=()):
    law = kind([[0, 1], [-4, -2]], [0, 4], 2, features=features, modifications=modifications)
    return sampled(plants.WingRock(), law, ac.waveforms.Sine(0.5, 3)), [0.6, 0.2]


def _in_trim(law):
    plant = plants.StateSpace([[0, 1], [-2, -3]], [0, 1])
    point, hardware = ac.trim(plant, hold={"x1": 0.5}), ac.Hardware(sample_time=0.01)
    return ac.ClosedLoop(plant, law, _SINE, hardware=hardware, trim=point), point.x


def _paper(make, variant):
    loop = make(variant, hardware=ac.Hardware(sample_time=1e-3))
    return loop, np.asarray(loop.plant.default_start())


_MODIFICATIONS = (
    adaptation.Normalisation(),
    adaptation.SigmaModification(0.1),
    adaptation.EModification(0.1),
    adaptation.DeadZone(0.001),
    adaptation.Projection(radius=0.05),
)
_GRID = adaptation.GaussianNetwork.grid([-1, -1], [1, 1], 20, constant=True)
_SINE = ac.waveforms.Sine(0.5, 3)

# Each makes a loop and a start.
SHIPPED = {
    "neuron": lambda: _chain(controllers.SingleNeuron([1, 0.5, 0.5], 10), 3),
    "modified neuron": lambda: _chain(controllers.SingleNeuron([1, 0.5], 10, _MODIFICATIONS)),
    "PID": lambda: _chain(controllers.PID(6, 3, 4, limit=1.5), reference=_SINE),
    "PID with limits": lambda: _chain(controllers.PID(6, 3, 4), 2, _SINE, minimum=0, maximum=1),
    "PID in trim": lambda: _in_trim(controllers.PID(6, 3, 4)),
    "LQR": lambda: _chain(controllers.LQR(plants.IntegratorChain(2), limit=0.3), reference=_SINE),
    "feedback": lambda: _chain(controllers.StateFeedback([4, 2], limit=1)),
    "linear": lambda: _chain(controllers.Linear(-8, 1, -70, 10), reference=_SINE),
    "nested": lambda: _chain(controllers.NestedSaturation([0.49, 0.24]), 3),
    "sliding": lambda: _chain(
        controllers.SlidingMode(plants.IntegratorChain(2), [2, 1], 3, 0.1), reference=_SINE
    ),
    "relay": lambda: _chain(controllers.Relay(3, -3, 0.05), 1, _SINE),
    "twisting": lambda: _chain(controllers.SuperTwisting([2, 1], 3, 2)),
    "adaptive twisting": lambda: _chain(controllers.AdaptiveSuperTwisting([2, 1], 3, 2, 5, 0.05)),
    "direct": lambda: _model_reference(controllers.DirectMRAC, adaptation.WingRockFeatures()),
    "400 weights": lambda: _model_reference(controllers.DirectMRAC, _GRID, _MODIFICATIONS[-1:]),
    "indirect": lambda: _model_reference(
        controllers.IndirectMRAC, None, (adaptation.Projection(lower=-0.02, upper=0.02),)
    ),
    "output feedback": lambda: _chain(
        controllers.OutputFeedbackMRAC([4], [1, 3, 4], plant_gain=1, amplitude=0.5), 2, _SINE
    ),
    "two stages": lambda: (
        sampled(plants.BallAndBeam(), controllers.TwoStageNeural(), 0.5, 1e-3),
        [0.2, 0, 0, 0],
    ),
    **{
        f"robot {variant}": lambda variant=variant: _paper(ac.studies.omni_robot_loop, variant)
        for variant in get_args(controllers.RobotLaw)
    },
    **{
        f"aircraft {variant}": lambda v=variant: _paper(ac.studies.morphing_aircraft_loop, v)
        for variant in get_args(controllers.AircraftLaw)
    },
}


def shipped_parts():
    """Every class of law, and of the parts of one, that the package offers."""
    offered = [getattr(m, name) for m in (controllers, adaptation) for name in m.__all__]
    parts = [kind for kind in offered if inspect.isclass(kind) and issubclass(kind, ac.Part)]
    return {kind for kind in parts if not inspect.isabstract(kind)}
