"""Study files: a loop, and the arguments of each verb, in TOML."""

import copy
import dataclasses
import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import tomli_w

import adaptivectl as ac

from .. import results
from .._errors import InputError, unknown
from ..results._text import read_text
from ._calls import SUPPLIED, check_keys, keys_of, located, made, parsed
from ._document import (
    LOOP_KEYS,
    Document,
    overlaps,
    put,
    reach,
    read_document,
    with_files,
    with_paths_joined,
)
from ._types import checked
from ._vocabulary import named

if TYPE_CHECKING:
    from ..loop import ClosedLoop

# Each verb's table holds arguments of these functions. The first is the one that it runs.
VERBS = {
    "simulate": ("simulate",),
    "roa": (
        "region_of_attraction",
        "converged_share",
        "refined_region",
        "nearest_failure",
        "stream",
    ),
    "sweep": ("sweep", "stream"),
    "basins": ("basins",),
    "prove": ("prove_region",),
    "margin": ("margin",),
    "verify": ("verify",),
    "sensitivity": ("sensitivity",),
    "compare": ("compare",),
    "export": ("export_c",),
    "bench": ("bench",),
    "tune": ("tune",),
    "fit": ("fit",),
    "trim": ("trim",),
}
_SHIPPED = Path(__file__).with_name("shipped")
_OWN_KEYS = ("format", "description", "parameters", *LOOP_KEYS, *VERBS)
_READERS = {"starts": "load_starts", "reference": "load_table", "disturbance": "load_table"}


def verb_keys(verb: str) -> dict[str, Any]:
    functions = (getattr(ac, name) for name in VERBS[verb])
    keys = {key: kind for function in functions for key, kind in keys_of(function).types.items()}
    return keys | ({"metrics": Any} if verb == "simulate" else {})  # for `Run.measure`


def _spelt_out(table: Document) -> Document:
    """The table with each short form written in full."""
    table = dict(table)
    for key, reader in _READERS.items():
        if isinstance(table.get(key), str) and table[key].lower().endswith(".csv"):
            table[key] = {"type": reader, "path": table[key]}
    if isinstance(table.get("hardware"), dict):
        table["hardware"] = {"type": "Hardware"} | table["hardware"]
    return table


class Study:
    """A study file, read. `load_study` makes one.

    **Attributes:** `name`; `text`, its TOML; `description`; `loop`.
    """

    def __init__(self, text: str, source: str, folder: Path) -> None:
        self.text, self.source, self.folder = text, source, folder.resolve()
        self.name = Path(source).stem
        with located(source):
            self.document = read_document(text)
        self.description = str(self.document.get("description", ""))

    def __repr__(self) -> str:
        return f"Study({self.source!r})"

    def _with_full_paths(self) -> Document:
        return with_files(self.document, lambda path: str(self.folder / path))

    @functools.cached_property
    def _parsed(self) -> Document:
        """Every key and type name in the study is checked, whichever verb is to run."""
        document = _spelt_out(self._with_full_paths())
        with located(self.source):
            known = dict.fromkeys(_OWN_KEYS)
            for verb in VERBS:
                if verb in document:
                    table = checked(verb, document[verb], dict[str, Any])
                    check_keys(verb, table, verb_keys(verb))
                    document[verb] = _spelt_out(table)
                if document.keys() - known.keys():  # so that few verbs need be imported
                    known |= verb_keys(verb)
            check_keys("", document, known)
            if "plant" not in document:
                raise InputError("There is no [plant] table. Add one, with its `type`.")
            del document["format"]
            return {key: parsed(value, key) for key, value in document.items()}

    @functools.cached_property
    def loop(self) -> "ClosedLoop":
        given, kinds = self._parsed, keys_of(ac.ClosedLoop).types
        with located(self.source):
            parts = {k: checked(k, made(given[k]), kinds[k]) for k in LOOP_KEYS if k in given}
            values = checked("parameters", made(given.get("parameters", {})), dict[str, Any])
            loop = ac.ClosedLoop(**parts).with_parameters(values)
            if "trim" not in given:
                return loop
            kinds, table = verb_keys("trim"), given["trim"]
            point = ac.trim(loop, **{k: checked(k, made(v), kinds[k]) for k, v in table.items()})
            return dataclasses.replace(loop, trim=point)

    def arguments(self, verb: str, function: Any = None, **overrides: Any) -> dict[str, Any]:
        """What the study gives to the verb's function, or to `function`, after the loop.

        A key in the verb's own table takes the place of the same key at the top.
        """
        if verb not in VERBS:
            raise unknown("verb", verb, VERBS)
        keys, loop = keys_of(function or getattr(ac, VERBS[verb][0])), self.loop
        given = self._parsed | self._parsed.get(verb, {})
        with located(self.source):
            for key in keys.required:
                if key not in (*given, *overrides, *SUPPLIED):
                    raise InputError(f"{verb} needs the key {key!r}. Add it to a [{verb}] table.")
            return {
                key: checked(key, made(value, loop), keys.types[key])
                for key, value in given.items()
                if key in keys.types and key not in overrides
            } | overrides

    def run(self, verb: str, function: Any = None, **overrides: Any) -> Any:
        """The result of a verb, such as "roa". `overrides` take the place of its arguments."""
        loop, arguments = self.loop, self.arguments(verb, function, **overrides)
        with located(self.source):
            result = (function or getattr(ac, VERBS[verb][0]))(loop, **arguments)
        if hasattr(result, "attrs"):
            result.attrs["study"] = self.text
        return result

    def updated(self, values: Mapping[str, Any], *, verb: str | None = None) -> "Study":
        """A copy with new values at dotted keys, as in {"controller.eta": 20, "t1": 30}.

        A value holds for every verb: it also replaces the same key in a verb's own table, and a
        parameter that is set is no longer swept. With `verb`, a key such as "starts.x1.num"
        changes the starts that this verb uses.
        """
        document = copy.deepcopy(self.document)
        with located(self.source):
            for path, value in values.items():
                if not re.fullmatch(r"[^.\[\]]+(\.[^.\[\]]+|\[-?\d+\])*", path):
                    raise InputError(f"{path!r} is not a key. Write it as in controller.c[0].")
                plain = value.tolist() if hasattr(value, "tolist") else value
                plain = with_files(plain, lambda file: str(Path(file).resolve()))
                self._set(document, path, plain, verb)
                document = with_paths_joined(document)
        return Study(tomli_w.dumps(document), self.source, self.folder) if values else self

    def _set(self, document: Document, path: str, value: Any, verb: str | None) -> None:
        first = re.split(r"[.\[]", path)[0]
        tables = [document, *(document[v] for v in VERBS if isinstance(document.get(v), dict))]
        if first not in LOOP_KEYS:
            holders = [table for table in tables if first in table]
            if path == first:
                holders.append(document)
            elif verb is not None or first in document or not holders:
                holders = [next((t for t in holders if t is document.get(verb or "")), document)]
            for table in holders:
                put(table, path, copy.deepcopy(value))
            return
        parameters = checked("parameters", document.get("parameters", {}), dict[str, Any])
        for key in [key for key in parameters if overlaps(path, key)]:
            del parameters[key]
        for varied in (table.get(name) for table in tables for name in ("over", "starts")):
            for key in list(varied) if isinstance(varied, dict) else ():
                if overlaps(path, key) or overlaps(key, path):
                    del varied[key]  # type: ignore[union-attr]
        if self._is_argument(document, path) and not any(overlaps(k, path) for k in parameters):
            put(document, path, value)
        else:
            document["parameters"] = parameters | {path: value}

    def _is_argument(self, document: Document, path: str) -> bool:
        """Whether the loop is made from the value at `path`, rather than working it out."""
        node, key, beyond = reach(document, path)
        if beyond:
            return node is document and key not in document and beyond[0][0] != "["
        if isinstance(node, list) or key in node or "type" not in node or key == "type":
            return True
        name = with_files(str(node["type"]), lambda file: str(self.folder / file))
        return callable(maker := named(name)) and key in keys_of(maker).types

    def with_loop(self, loop: "ClosedLoop") -> "Study":
        """A copy that makes `loop`, which differs from its own only in numbers: a tuned one."""

        def changes(study: Study) -> dict[str, Any]:
            own = study.loop.parameters
            wanted = loop.parameters.items()
            return {path: v for path, v in wanted if not np.array_equal(own.get(path), v)}  # type: ignore[arg-type]

        study = self.updated(changes(self))
        # Setting an argument may also have moved a number that is worked out from it.
        rest = {f"parameters.{path}": value for path, value in changes(study).items()}
        return study.updated(rest)

    def text_for(self, folder: str | os.PathLike[str]) -> str:
        """The study's TOML, with the paths of its files as they are seen from `folder`."""
        there = Path(folder).resolve()

        def seen(path: str) -> str:
            same_drive = there.is_relative_to(Path(path).anchor)
            return Path(os.path.relpath(path, there) if same_drive else path).as_posix()

        moved = with_files(self._with_full_paths(), seen)
        return self.text if moved == self.document else tomli_w.dumps(moved)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write the study. It still finds its Python and CSV files from its new place."""
        text = self.text_for(Path(path).parent)
        return results.write_atomically(path, text, overwrite=overwrite)


def shipped_studies() -> dict[str, str]:
    """The name and the description of each study that comes with the package."""
    names = sorted(path.stem for path in _SHIPPED.glob("*.toml"))
    return {name: _shipped(name).description for name in names}


def _shipped(name: str) -> Study:
    return Study(read_text(_SHIPPED / f"{name}.toml"), name, _SHIPPED)


def load_study(study: str | os.PathLike[str]) -> Study:
    """A study from a TOML file, or a shipped one by its name, such as "chain".

    Using a study runs any Python file that it names.
    """
    path = Path(study)
    if not path.suffix and not path.is_file() and len(path.parts) == 1:
        if not (_SHIPPED / f"{study}.toml").is_file():
            files = [file.name for file in Path().glob("*.toml")]
            raise unknown("study", str(study), [*shipped_studies(), *files])
        return _shipped(str(study))
    if path.suffix == ".py":
        raise InputError(f'{path} is not a study. Name it in one, as type = "{path.name}:CLASS".')
    if path.suffix == ".nc":
        raise InputError(f"{path} is a result. Print its study with: adaptivectl show {path}")
    return Study(read_text(path), str(study), path.parent)
