"""The system to be controlled."""

import abc
import inspect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._errors import InputError, positive_number, unknown
from ..engine import is_traced
from ._part import Part, check_shape
from ._resets import Reset


class Plant(Part):
    """A plant x' = f(t, x, u). A subclass gives `state_names`, `input_names` and `dynamics`.

    ```python
    class Pendulum(ac.Plant):
        damping: float = 0.1
        state_names = ("angle", "rate")
        input_names = ("torque",)
        angles = ("angle",)

        def dynamics(self, t, x, u):
            return jnp.array([x[1], u[0] - self.damping * x[1] - jnp.sin(x[0])])
    ```

    **Optional attributes:** `angles`, the states and outputs whose errors wrap at 2 pi and which
    never count towards `escape`; `units`, from a name to its unit, for plots; `scales`, from a
    state's name to its typical size, which may be a property that depends on parameters.
    """

    if TYPE_CHECKING:  # mypy would take an `AbstractVar` for a dataclass field

        @property
        def state_names(self) -> tuple[str, ...]: ...
        @property
        def input_names(self) -> tuple[str, ...]: ...
        @property
        def scales(self) -> Mapping[str, Any]: ...
    else:
        state_names: eqx.AbstractVar[tuple[str, ...]]
        input_names: eqx.AbstractVar[tuple[str, ...]]
        scales = {}  # annotated, it would reorder the fields of a subclass that uses the name
    angles: ClassVar[tuple[str, ...]] = ()
    units: ClassVar[Mapping[str, str]] = {}

    def __check_init__(self) -> None:
        for label in ("state_names", "input_names", "output_names", "angles"):
            names = getattr(self, label)
            listed = isinstance(names, tuple | list) and all(isinstance(n, str) for n in names)
            if not listed or len(set(names)) < len(names):
                raise InputError(
                    f"{type(self).__name__}'s {label} is {names!r}. Give a tuple of different "
                    "strings; one of a single name needs its comma, as in ('x',)."
                )
        if not self.state_names:
            raise InputError(f"{type(self).__name__}'s state_names is empty. Name each state.")
        for name in self.angles:
            if name not in (*self.state_names, *self.output_names):
                raise unknown("angle", name, self.state_names)
        for name, size in _declared_scales(self).items():
            label = f"{type(self).__name__}'s scales[{name!r}]"
            if name not in self.state_names:
                raise unknown("state in scales", name, self.state_names)
            if is_traced(size):
                check_shape(label, size, ())
            else:
                positive_number(label, size)

    @abc.abstractmethod
    def dynamics(
        self, t: Array, x: Float[Array, " states"], u: Float[Array, " inputs"]
    ) -> Float[Array, " states"]:
        """The rate of the state."""

    def default_start(self) -> Float[Array, " states"]:
        """The start of every state that a run does not name."""
        return jnp.zeros(len(self.state_names))

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of what `outputs` returns."""
        return self.state_names

    def outputs(self, t: Array, x: Float[Array, " states"]) -> Float[Array, " outputs"]:
        """What is measured, which is all that the controller sees. By default, the state.

        A plant with direct feedthrough gives `outputs(self, t, x, u)`.
        """
        return x

    @property
    def has_feedthrough(self) -> bool:
        """Whether the outputs may depend on the input."""
        parameters = list(inspect.signature(self.outputs).parameters.values())
        return len(parameters) > 2 and (
            parameters[2].name == "u" or parameters[2].default is inspect.Parameter.empty
        )

    def measure(
        self, t: Array, x: Float[Array, " states"], u: Float[Array, " inputs"]
    ) -> Float[Array, " outputs"]:
        """`outputs`, with or without feedthrough. For callers, not for overriding."""
        return self.outputs(t, x, *[u] * self.has_feedthrough)

    def limits(self, t: Array, x: Float[Array, " states"]) -> Float[Array, " limits"]:
        """Margins that must not go below zero. A run that breaks one has diverged."""
        return jnp.zeros(0)

    def resets(self, t: Array, x: Float[Array, " states"]) -> Sequence[Reset]:
        """Jumps in the state, such as impacts."""
        return ()

    def signals(
        self, t: Array, x: Float[Array, " states"], u: Float[Array, " inputs"]
    ) -> dict[str, Array]:
        """Further named quantities, for plots and metrics."""
        return {}


def state_scales(plant: Plant) -> Float[Array, " states"]:
    """The size that the plant declares for each state, or zero. It has no derivative."""
    declared = _declared_scales(plant)
    sizes = jnp.array([declared.get(name, 0.0) for name in plant.state_names], float)
    return jax.lax.stop_gradient(sizes)


def _declared_scales(plant: Plant) -> Mapping[str, Any]:
    scales: Any = plant.scales
    if isinstance(scales, Mapping):
        return scales
    if "scales" in plant.__dataclass_fields__:  # a parameter of the user's that has this name
        return {}
    raise InputError(
        f"{type(plant).__name__}'s scales is {scales!r}. Give typical sizes by state, as in "
        f"{{{plant.state_names[0]!r}: 1e-6}}."
    )
