"""The law's C, wrapped for co-simulation under FMI 2.0."""

import hashlib
import importlib.metadata
import io
import os
import shlex
import subprocess
import tempfile
import xml.etree.ElementTree as xml
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._errors import InputError
from ..compiler.targets.c import INDENT
from ._interface import Interface
from ._source import Source
from ._templates import filled

_KINDS = {
    "input": {"causality": "input", "variability": "continuous"},
    "output": {"causality": "output", "variability": "discrete", "initial": "calculated"},
    "parameter": {"causality": "parameter", "variability": "tunable", "initial": "exact"},
    "local": {"causality": "local", "variability": "discrete", "initial": "calculated"},
}


class _Block(NamedTuple):
    """An array in the wrapper's struct, with the name, unit and start of each of its variables."""

    member: str
    kind: str
    variables: list[tuple[str, str, float | None]]


def _blocks(interface: Interface) -> Iterator[_Block]:
    def elements(label: str, shape: tuple[int, ...]) -> list[str]:
        """Counted from 1, as in Modelica and MATLAB."""
        indices = (",".join(str(k + 1) for k in index) for index in np.ndindex(shape))
        return [f"{label}[{index}]" if index else label for index in indices]

    for argument, signals in interface.signals.items():
        kind, start = ("output", None) if argument == "command" else ("input", 0.0)
        yield _Block(argument, kind, [(f"{argument}.{s.name}", s.unit, start) for s in signals])
    for m in interface.parameters:
        values = interface.program.law.parameters[m.label].ravel().tolist()
        pairs = zip(elements(f"parameters.{m.name}", m.nodes.shape), values, strict=True)
        yield _Block(f"parameters.{m.name}", "parameter", [(n, m.unit, v) for n, v in pairs])
    for m in interface.state:
        names = elements(f"state.{m.name}", m.nodes.shape)
        yield _Block(f"state.{m.name}", "local", [(name, m.unit, None) for name in names])


def _printable(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _description(interface: Interface, blocks: list[_Block], guid: str) -> bytes:
    law, name = interface.program.law, interface.name
    root = xml.Element(
        "fmiModelDescription",
        fmiVersion="2.0",
        modelName=name,
        guid=guid,
        description=_printable(f"{law.name}, sampled every {law.sample_time:g} s"),
        generationTool=f"adaptivectl {importlib.metadata.version('adaptivectl')}",
    )
    abilities = ("canHandleVariableCommunicationStepSize", "canGetAndSetFMUstate")
    flags = dict.fromkeys((*abilities, "canNotUseMemoryManagementFunctions"), "true")
    mode = xml.SubElement(root, "CoSimulation", {"modelIdentifier": name} | flags)
    sources = xml.SubElement(mode, "SourceFiles")
    for file in (f"{name}.c", f"{name}_fmu.c"):
        xml.SubElement(sources, "File", name=file)
    variables = [(block.kind, *variable) for block in blocks for variable in block.variables]
    if units := sorted({_printable(unit) for _, _, unit, _ in variables if unit}):
        xml.SubElement(root, "UnitDefinitions").extend(xml.Element("Unit", name=u) for u in units)
    xml.SubElement(root, "DefaultExperiment", startTime="0", stepSize=repr(law.sample_time))
    listed = xml.SubElement(root, "ModelVariables")
    for reference, (kind, label, unit, start) in enumerate(variables):
        own = {"name": _printable(label), "valueReference": str(reference)} | _KINDS[kind]
        real = xml.SubElement(xml.SubElement(listed, "ScalarVariable", own), "Real")
        if unit:
            real.set("unit", _printable(unit))
        if start is not None:
            real.set("start", repr(start).replace("inf", "INF"))
    structure = xml.SubElement(root, "ModelStructure")
    outputs = [str(k) for k, (kind, *_) in enumerate(variables, start=1) if kind == "output"]
    for section in ("Outputs", "InitialUnknowns"):
        xml.SubElement(structure, section).extend(xml.Element("Unknown", index=k) for k in outputs)
    xml.indent(root)
    return xml.tostring(root, "UTF-8", xml_declaration=True)


def _library(sources: dict[str, str], fmpy: Any) -> bytes:
    compiler = shlex.split(os.environ.get("CC", "cc"), posix=os.name == "posix")
    headers = Path(fmpy.__file__).with_name("c-code")
    with tempfile.TemporaryDirectory() as folder:
        for file, text in sources.items():
            Path(folder, file).write_text(text, encoding="utf-8")
        library = Path(folder, f"library{fmpy.sharedLibraryExtension}")
        options = ["-std=c99", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", f"-I{headers}"]
        files = [file for file in sources if file.endswith(".c")]
        command = [*compiler, *options, *files, "-lm", "-o", library.name]
        try:
            subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            raise InputError(
                f"The FMU could not be built with {shlex.join(compiler)}. Install GCC or Clang, "
                f"and name it in the variable CC. {getattr(error, 'stderr', error)}"
            ) from None
        return library.read_bytes()


def packaged(interface: Interface, source: Source) -> bytes:
    """The FMU's zip archive."""
    try:
        import fmpy
    except ModuleNotFoundError as error:
        raise InputError("This needs FMPy. Run `pip install 'adaptivectl[fmi]'`.") from error
    name, blocks = interface.name, [block for block in _blocks(interface) if block.variables]
    guid = hashlib.sha256("".join(source.files.values()).encode()).hexdigest()[:32]
    rows = (
        f"{INDENT}{{offsetof(Instance, {b.member}), {len(b.variables)}U, "
        f"{int(b.kind in ('input', 'parameter'))}}},"
        for b in blocks
    )
    wrapper = filled(
        "fmu.c",
        name=name,
        NAME=name.upper(),
        guid=guid,
        sample_time=repr(interface.program.law.sample_time),
        blocks="\n".join(rows),
    )
    sources = source.files | {f"{name}_fmu.c": wrapper}
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as fmu:
        fmu.writestr("modelDescription.xml", _description(interface, blocks, guid))
        binary = f"binaries/{fmpy.platform}/{name}{fmpy.sharedLibraryExtension}"
        fmu.writestr(binary, _library(sources, fmpy))
        for file, text in sources.items():
            fmu.writestr(f"sources/{file}", text)
    return archive.getvalue()
