"""An annotation counts for what it means, and not for how it is spelt."""

import dataclasses
import enum
import typing

import jax
import jaxtyping
import numpy as np
import pytest

import adaptivectl as ac
from adaptivectl.loop import Part

NAMES = {
    "ac": ac,
    "np": np,
    "Part": Part,
    "InitVar": dataclasses.InitVar,
    "Gain": ac.Positive,
    "Count": int,
    "Order": typing.NewType("Order", int),
    "Constant": typing.ClassVar[float],
    "Mode": enum.IntEnum("Mode", "A B"),
    **{name: type(name, (), {}) for name in ("RealThing", "Variable", "Positive")},
    **{name: getattr(typing, name) for name in ("Annotated", "Any", "ClassVar", "Optional")},
    **{name: getattr(jaxtyping, name) for name in ("Array", "Float", "Int")},
}


@pytest.fixture(params=["", "from __future__ import annotations"], ids=["types", "text"])
def holder(request):
    def make(annotation):
        source = f"""{request.param}
def make():
    Local = ac.NonNegative
    class Holder(Part):
        value: {annotation} = 1
    return Holder
"""
        names = dict(NAMES)
        exec(source, names)
        return names["make"]()

    return make


@pytest.mark.parametrize(
    "annotation", ["Gain", "Optional[Gain]", "Local | None", "'ac.Positive'", "list[Gain]"]
)
def test_a_sign_is_checked_under_any_alias(holder, annotation):
    with pytest.raises(ac.InputError, match="Holder's value is -1"):
        holder(annotation)(-1)


@pytest.mark.parametrize(
    "annotation", ["Count", "Optional[int]", "None | int", "Order", "Annotated[int, 'Real size']"]
)
def test_a_whole_number_is_structure(holder, annotation):
    part = holder(annotation)(3)
    assert (type(part.value), jax.tree.leaves(part)) == (int, [])


@pytest.mark.parametrize(
    "annotation", ["Optional[float]", "Annotated[float, 'Variance']", "Float[Array, '']", "'Later'"]
)
def test_a_quantity_becomes_a_floating_array(holder, annotation):
    assert holder(annotation)(3).value.dtype == float


@pytest.mark.parametrize("name", ["RealThing", "Variable", "Positive"])
def test_a_class_is_not_judged_by_its_name(holder, name):
    thing = NAMES[name]()
    assert holder(name)(thing).value is thing
    assert holder(f"{name} | float")(2).value.dtype == float


def test_indices_and_choices_stay_whole(holder):
    assert holder("Int[Array, 'n']")([0, 1]).value == [0, 1]
    assert holder("Mode")(NAMES["Mode"].B).value is NAMES["Mode"].B


@pytest.mark.parametrize("annotation", ["ClassVar[ac.Real]", "Constant", "InitVar[float]"])
def test_what_is_not_a_field_is_left_alone(holder, annotation):
    assert dataclasses.fields(holder(annotation)) == ()


def test_a_name_imported_only_for_a_type_checker_keeps_its_meaning():
    names = {"Part": Part}
    exec("class Holder(Part):\n    value: 'ac.Positive | None' = None", names)
    with pytest.raises(ac.InputError, match="above zero"):
        names["Holder"](0)
