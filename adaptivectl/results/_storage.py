"""Results as netCDF files. They hold only numbers and text, so opening one runs no code."""

import io
import itertools
import json
import os
import uuid
import warnings
from pathlib import Path
from typing import Any

import h5netcdf
import numpy as np
import xarray as xr

from .._errors import InputError
from ._memory import check_room
from ._migrations import FORMAT_VERSION, MIGRATIONS

_VERSION_KEY, _RENAMED_KEY = "adaptivectl_format", "adaptivectl_renamed"


def write_atomically(
    path: str | os.PathLike[str], content: bytes | str, *, overwrite: bool = False
) -> Path:
    """Write a file whole or not at all, making its folder if need be.

    **Returns:** its path, which has a number added if the file there cannot be replaced.
    """
    path = Path(path)
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Give another name, or ask to overwrite it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        return _moved(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _moved(partial: Path, path: Path) -> Path:
    try:
        return partial.replace(path)
    except PermissionError:  # as on Windows, while another program has the file open
        others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
        beside = partial.replace(next(other for other in others if not other.exists()))
    warnings.warn(
        f"{path} cannot be replaced: another program may have it open. The new one is {beside}.",
        stacklevel=4,
    )
    return beside


def as_dataset(result: Any) -> xr.Dataset:
    """Any result as a dataset. One that is not a dataset already has a `to_dataset` method."""
    if isinstance(result, xr.Dataset):
        return result
    if not hasattr(result, "to_dataset"):
        raise InputError(f"A {type(result).__name__} is not a result. Give what a verb returned.")
    return result.to_dataset()


def check_loadable(dataset: xr.Dataset, *, copies: int) -> None:
    remedy = "Select a part of it. What `stream` wrote is read only as it is used."
    check_room("This result", copies * dataset.nbytes, remedy)


def _storable_names(dataset: xr.Dataset) -> dict[str, str]:
    """Other names for those that netCDF cannot hold: with a slash, empty, or a lone dot."""
    names = list(dict.fromkeys(map(str, (*dataset.variables, *dataset.dims))))
    renamed: dict[str, str] = {}
    for name in names:
        if "/" in name or name in ("", "."):
            stored = name.replace("/", "_per_")
            while stored in (*names, *renamed.values()):
                stored += "_"
            renamed[name] = stored
    return renamed


def save(result: Any, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
    """Write any verb's result as a netCDF-4 file, with a format version and all its attributes."""
    dataset = as_dataset(result).drop_encoding().assign_attrs({_VERSION_KEY: FORMAT_VERSION})
    check_loadable(dataset, copies=2)
    if renamed := _storable_names(dataset):
        record = json.dumps({stored: name for name, stored in renamed.items()})
        dataset = dataset.rename(renamed).assign_attrs({_RENAMED_KEY: record})
    # Made in memory, since HDF5 does not survive a full disk. `to_netcdf` would do the same, but
    # first spends a second importing Dask wherever that is installed.
    buffer = io.BytesIO()
    with h5netcdf.File(buffer, "w") as file:
        dataset.dump_to_store(xr.backends.H5NetCDFStore(file, mode="w", lock=False))
    return write_atomically(path, buffer.getvalue(), overwrite=overwrite)


def load(path: str | os.PathLike[str]) -> xr.Dataset:
    """Read a file that `save` wrote. Every kind of result comes back as a dataset."""
    if Path(path).is_dir():
        raise InputError(f"{path} is a folder. Give a .nc file; `open_stream` reads streamed runs.")
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}. Give the path of a saved result.")
    try:
        with xr.open_dataset(
            path, engine="h5netcdf", decode_times=False, decode_timedelta=False, phony_dims="sort"
        ) as opened:
            version = opened.attrs.pop(_VERSION_KEY, None)
            known = isinstance(version, int | np.integer) and 1 <= version <= FORMAT_VERSION
            dataset = opened.load() if known else None
    except (OSError, ValueError, KeyError, RuntimeError) as error:
        raise InputError(f"{path} is not a result, or is damaged: {error}") from None
    if not isinstance(version, int | np.integer):
        raise InputError(f"{path} is not a result. Give a file that adaptivectl saved.")
    if dataset is None:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade adaptivectl."
        )
    names = json.loads(dataset.attrs.pop(_RENAMED_KEY, "{}"))
    dataset = dataset.drop_encoding().rename(names)
    for migrate in MIGRATIONS[version - 1 :]:
        dataset = migrate(dataset)
    return dataset
