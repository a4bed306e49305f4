"""The files that replay the test vectors on a target."""

import numpy as np

from ..compiler.targets.c import INDENT, initialiser, subscripts
from ._interface import Interface
from ._templates import filled
from ._vectors import Vectors


def check_files(interface: Interface, vectors: Vectors) -> dict[str, str]:
    name = interface.name
    arrays = {"measured": vectors.measured, "reference": vectors.reference}
    arrays |= {"command": vectors.command.value, "command_tolerance": vectors.command.tolerance}
    lines = []
    for position, member in enumerate(interface.state):
        wanted, tolerance = f"state_{position}", f"state_{position}_tolerance"
        arrays |= zip((wanted, tolerance), map(np.ravel, vectors.state[member.label]), strict=True)
        found = f"&state.{member.name}{subscripts([0] * member.nodes.ndim)}"
        lines.append(
            f"{INDENT}faults += misses({found}, recorded_{wanted},\n"
            f"{INDENT}                 recorded_{tolerance}, {member.nodes.size}U);\n"
        )
    tables = (
        f"static const {name}_real recorded_{key}{subscripts(values.shape)} = "
        f"{initialiser(values)};"
        for key, values in arrays.items()
        if values.size
    )
    common = {"name": name, "NAME": name.upper(), "count": len(vectors.measured)}
    return {
        f"{name}_vectors.h": filled("vectors.h", tables="\n\n".join(tables), **common),
        f"{name}_check.c": filled(
            "check.c",
            reference="recorded_reference[k]" if vectors.reference.size else "0",
            states="".join(lines),
            **common,
        ),
    }
