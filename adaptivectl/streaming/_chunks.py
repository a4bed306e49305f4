"""A stream's folder: a header, and one checked file for each chunk of runs."""

import functools
import hashlib
import io
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from .._errors import InputError
from ..results._names import coordinate_name
from ..results._results import variables
from ..results._storage import load, write_atomically
from ..runs._plan import Plan
from ..runs._sweep import Sweep

STREAM_FORMAT = 1
HEADER = "stream.nc"
CHUNK_PATTERN = f"chunk-{'[0-9]' * 7}.npz"
_CELLS_AT_ONCE = 2**20


class Chunks(NamedTuple):
    """The chunks of `runs` runs, `size` to a file.

    A file is a NumPy archive, which has a checksum for each array. Its stamp ties it to its place
    in its run, so one that strays in from elsewhere counts as damaged.
    """

    folder: Path
    fingerprint: str
    runs: int
    size: int

    @property
    def numbers(self) -> range:
        return range(math.ceil(self.runs / self.size))

    def bounds(self, number: int) -> tuple[int, int]:
        return number * self.size, min((number + 1) * self.size, self.runs)

    def path(self, number: int) -> Path:
        return self.folder / f"chunk-{number:07d}.npz"

    def _stamp(self, number: int, names: Any) -> str:
        facts = (STREAM_FORMAT, self.fingerprint, self.bounds(number), sorted({*names, "stamp"}))
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()

    def write(self, number: int, arrays: dict[str, Any]) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, stamp=self._stamp(number, arrays), **arrays)
        write_atomically(self.path(number), buffer.getvalue(), overwrite=True)

    def read(self, number: int, names: Any = None) -> dict[str, np.ndarray] | None:
        """The named arrays, or all of them. None if the chunk is missing or damaged."""
        try:
            with self.path(number).open("rb") as file, np.load(file, allow_pickle=False) as archive:
                if archive["stamp"] != self._stamp(number, archive.files):
                    return None
                names = archive.files if names is None else names
                # Reading to the end, which a damaged shape would prevent, checks the checksum.
                contents = {name: archive.zip.read(f"{name}.npy") for name in names}
            return {n: np.load(io.BytesIO(c), allow_pickle=False) for n, c in contents.items()}
        except (PermissionError, MemoryError):
            raise
        except Exception:  # zipfile and NumPy raise a dozen kinds of error on damaged bytes
            return None

    def require(self, number: int, names: Any = None) -> dict[str, np.ndarray]:
        arrays = self.read(number, names)
        if arrays is None:
            raise InputError(
                f"{self.path(number)} is missing or damaged. Repeat the call to `stream`, which "
                "computes it again."
            )
        return arrays


def is_listed(plan: Plan) -> bool:
    """Whether each start has its own coordinates, which are then kept in the chunks."""
    return "start" in plan.sizes and "start" not in plan.starts.names


def compute_chunk(sweep: Sweep, first: int, last: int) -> dict[str, Any]:
    """The arrays of one chunk's file."""
    plan, batch, stiff_before = sweep.plan, sweep.batch, sweep.batch.stiff_rows
    results = variables(sweep.report(first, last), {"run": last - first})
    arrays: dict[str, Any] = {f"result.{name}": v.values for name, v in results.items()}
    if is_listed(plan) and first < len(plan.starts):
        columns = plan.starts.rows(first, min(last, len(plan.starts))).T
        for name, column in zip(plan.starts.names, columns, strict=True):
            arrays[f"start.{coordinate_name(name)}"] = np.ascontiguousarray(column)
    return arrays | {
        "stiff_runs": batch.stiff_rows - stiff_before,
        "path": batch.path,
        "path_reason": batch.path_reason,
        "device": sweep.execution.device,
    }


class _OnDisk(BackendArray):
    """One array of every chunk, on the dimensions `sizes`. Only what is indexed is read."""

    def __init__(self, chunks: Chunks, name: str, sizes: Any, like: np.ndarray) -> None:
        self._chunks, self._name, self._sizes = chunks, name, tuple(sizes)
        self.shape, self.dtype = (*self._sizes, *like.shape[1:]), like.dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._gather)

    def _gather(self, key: tuple[Any, ...]) -> np.ndarray:
        picks = [
            range(size)[k] if isinstance(k, slice) else np.atleast_1d(k)
            for k, size in zip(key, self.shape, strict=True)
        ]
        leading, trailing = picks[: len(self._sizes)], picks[len(self._sizes) :]
        read = functools.lru_cache(1)(lambda n: self._chunks.require(n, [self._name])[self._name])
        found = np.empty((math.prod(map(len, leading)), *map(len, trailing)), self.dtype)
        for first in range(0, len(found), _CELLS_AT_ONCE):
            block = found[first : first + _CELLS_AT_ONCE]
            numbers, offsets = np.divmod(self._runs(leading, first, len(block)), self._chunks.size)
            edges = [0, *np.flatnonzero(np.diff(numbers)) + 1, len(block)]
            for own in map(slice, edges, edges[1:]):
                block[own] = read(int(numbers[own.start]))[np.ix_(offsets[own], *trailing)]
        kept = (
            len(p) for p, k in zip(picks, key, strict=True) if isinstance(k, slice | np.ndarray)
        )
        return found.reshape(tuple(kept))

    def _runs(self, picks: list[Any], first: int, count: int) -> np.ndarray:
        """The run behind each of `count` cells of the selection."""
        cells = np.unravel_index(np.arange(first, first + count), list(map(len, picks)))
        positions = [
            pick.start + pick.step * cell if isinstance(pick, range) else pick[cell]
            for pick, cell in zip(picks, cells, strict=True)
        ]
        return np.asarray(np.ravel_multi_index(positions, self._sizes))


def read_header(folder: Path) -> tuple[xr.Dataset, Chunks]:
    header = load(folder / HEADER)
    if header.attrs.get("stream_format") != STREAM_FORMAT:
        raise InputError(
            f"{folder / HEADER} has stream format {header.attrs.get('stream_format')}, and this "
            f"release reads format {STREAM_FORMAT}. Use the release that wrote it."
        )
    runs = math.prod(json.loads(header.attrs["sizes"]).values())
    return header, Chunks(folder, header.attrs["fingerprint"], runs, int(header.attrs["chunk"]))


def open_stream(folder: str | os.PathLike[str]) -> xr.Dataset:
    """Open what `stream` wrote. Values are read from the disk only when they are used."""
    header, chunks = read_header(Path(folder).resolve())
    done = sum(chunks.path(number).exists() for number in chunks.numbers)
    if done < len(chunks.numbers):
        raise InputError(
            f"{folder} holds {done:,} of its {len(chunks.numbers):,} chunks. Repeat the call to "
            "`stream` to finish it."
        )
    sizes, first = json.loads(header.attrs.pop("sizes")), chunks.require(0)
    units = json.loads(header.attrs.pop("start_units"))

    def section(prefix: str) -> dict[str, np.ndarray]:
        return {k.removeprefix(prefix): v for k, v in first.items() if k.startswith(prefix)}

    def lazy(name: str, dims: Any) -> Any:
        array = _OnDisk(chunks, name, [sizes[dim] for dim in dims], first[name])
        return indexing.LazilyIndexedArray(array)

    report: dict[str, Any] = section("result.")
    report["metrics"] = {name: report[name] for name in json.loads(header.attrs["metrics"])}
    arrays = {
        name: xr.Variable((*sizes, *like.dims[1:]), lazy(f"result.{name}", sizes), like.attrs)
        for name, like in variables(report, {"run": len(report["outcome"])}).items()
    }
    starts = {
        name: xr.Variable("start", lazy(f"start.{name}", ["start"]), units.get(name))
        for name in section("start.")
    }
    stiff = sum(int(chunks.require(n, ["stiff_runs"])["stiff_runs"]) for n in chunks.numbers)
    ran = {name: str(first[name]) for name in ("path", "path_reason", "device")}
    return xr.Dataset(
        arrays,
        {**header.coords, **starts},
        header.attrs | ran | {"stiff_runs": stiff, "kind": "sweep"},
    )
