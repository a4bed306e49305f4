"""The verbs that write a law out."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from .._errors import InputError
from ..compiler import Unsupported
from ..compiler.targets.c import identifier
from ..loop import ClosedLoop, describe
from ..results import write_atomically
from ..results._results import versions
from ._check import check_files
from ._fmu import packaged
from ._interface import Interface
from ._law import Law, Precision, ReferenceSource
from ._program import Program, refusal
from ._source import Source
from ._vectors import Vectors, record


@dataclasses.dataclass(frozen=True, repr=False)
class Exported:
    """What `export_c` wrote.

    **Attributes:** `files`, their paths; `parameters`, the member of the C struct for each path
    in the loop; `fixed`, the paths that were built in; `stack_bytes`, the size of a call's local
    arrays; `rounding`, the most that the precision moved a command in the recorded run, as a
    share of that command's peak.
    """

    files: tuple[Path, ...]
    parameters: dict[str, str]
    fixed: tuple[str, ...]
    stack_bytes: int
    _interface: Interface
    _vectors: Vectors

    @property
    def rounding(self) -> float:
        peaks = np.abs(self._vectors.command.value).max(axis=0)
        return float((self._vectors.rounding / np.where(peaks > 0, peaks, 1)).max())

    def __repr__(self) -> str:
        law = self._interface.program.law
        lines = [
            f"{law.name} as C in {law.real}, to be called every {law.sample_time:g} s",
            f"  files:      {', '.join(path.name for path in self.files)}",
            f"  parameters: {', '.join(self.parameters.values()) or 'none'}",
            *[f"  built in:   {', '.join(self.fixed)}"] * bool(self.fixed),
            f"  rounding:   up to {self.rounding:.2g} of the command's peak, "
            f"in {len(self._vectors.measured):,} samples",
        ]
        return "\n".join(lines)

    def to_dataset(self) -> xr.Dataset:
        """The test vectors, as an `xarray.Dataset`."""
        law, vectors, signals = self._interface.program.law, self._vectors, self._interface.signals
        found = {}
        for label, argument, role, values in (
            ("measured", "measured", "output", vectors.measured),
            ("reference", "reference", "signal", vectors.reference),
            ("command", "command", "input", vectors.command.value),
            ("rounding", "command", "signal", vectors.rounding),
            ("tolerance", "command", "signal", vectors.command.tolerance),
        ):
            for signal, column in zip(signals[argument], values.T, strict=True):
                unit = {"units": signal.unit} if signal.unit else {}
                found[f"{label}.{signal.name}"] = xr.Variable("t", column, {"role": role} | unit)
        times = np.arange(len(vectors.measured)) * law.sample_time
        attributes = {"kind": "export", "loop": json.dumps(describe(law.loop))}
        attributes |= {"precision": law.real.name, "versions": versions()}
        return xr.Dataset(found, {"t": ("t", times, {"units": "s"})}, attributes)


def _translated(law: Law, name: str, fixed: Sequence[str]) -> tuple[Interface, Source]:
    interface = Interface(Program(law, fixed), name)
    try:
        return interface, Source(interface)
    except Unsupported as obstacle:
        raise refusal(law, obstacle) from None


def _path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} is {value!r}. Give a path.")
    return Path(value)


def _write(files: Mapping[Path, Any], overwrite: bool) -> None:
    for path in files:  # all or none
        if path.exists() and not overwrite:
            raise InputError(f"{path} exists. Give another name, or overwrite=True.")
    for path, content in files.items():
        try:
            write_atomically(path, content, overwrite=True)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Give another path.") from None


def export_c(
    loop: ClosedLoop,
    folder: str | os.PathLike[str],
    *,
    name: str = "controller",
    precision: Precision = "float32",
    reference_from: ReferenceSource = "caller",
    fixed: Sequence[str] = (),
    x0: Any = None,
    vectors: int = 200,
    overwrite: bool = False,
) -> Exported:
    """Write the loop's controller as C99, with test vectors and a program that checks them.

    **Arguments:**

    - `loop`: a closed loop with a sample time.
    - `folder`: it gets NAME.h, NAME.c, NAME_vectors.h and NAME_check.c.
    - `name`: the prefix of the files, and of every name in the header.
    - `precision`: the type of every real number in the C.
    - `reference_from`: "caller", who passes the reference at each sample; or "loop", whose
      reference is then worked out in the C, from the law's clock.
    - `fixed`: the paths of parameters to build in. The rest can change at run time.
    - `x0`, `vectors`: the plant's start in the recorded run, and its number of samples. By
      default the plant's own start, moved a little if the law would do nothing there.
    - `overwrite`: whether to replace files of these names.

    **Returns:** an `Exported`.
    """
    folder = _path("folder", folder)
    interface, source = _translated(Law(loop, precision, reference_from), name, fixed)
    recorded = record(interface.program, x0, vectors)
    texts = source.files | check_files(interface, recorded)
    files = {folder / file: text for file, text in texts.items()}
    _write(files, overwrite)
    members = {member.label: member.name for member in interface.parameters}
    built_in = tuple(interface.program.fixed)
    return Exported(tuple(files), members, built_in, source.stack_bytes, interface, recorded)


def export_fmu(
    loop: ClosedLoop,
    path: str | os.PathLike[str],
    *,
    precision: Precision = "float64",
    reference_from: ReferenceSource = "caller",
    fixed: Sequence[str] = (),
    overwrite: bool = False,
) -> Path:
    """Write the loop's controller as an FMI 2.0 co-simulation FMU, and return its path.

    It holds the C that `export_c` writes, and a build of it for this computer. It needs the `fmi`
    extra and a C compiler: `cc`, or the one that the variable CC names. The arguments are those
    of `export_c`.
    """
    path = _path("path", path)
    if path.suffix != ".fmu":
        raise InputError(f"path is {str(path)!r}. Give a file name that ends in .fmu.")
    law = Law(loop, precision, reference_from)
    _write({path: packaged(*_translated(law, identifier(path.stem), fixed))}, overwrite)
    return path
