"""NVIDIA's driver, through ctypes. Names, types and numbers are those of `cuda.h`."""

import contextlib
import ctypes
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import numpy as np

from ...._errors import InputError

SIGNATURES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [POINTER(c_int)],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetName": [c_void_p, c_int, c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuModuleLoadDataEx": [POINTER(c_void_p), c_char_p, c_uint, POINTER(c_int), POINTER(c_void_p)],
    "cuModuleGetFunction": [POINTER(c_void_p), c_void_p, c_char_p],
    "cuModuleUnload": [c_void_p],
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": [POINTER(c_int), c_void_p, c_int, c_size_t],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "cuStreamSynchronize": [c_void_p],
}
_OWN_STREAM = 2  # CU_STREAM_PER_THREAD
_KILOHERTZ, _MULTIPROCESSORS, _BUS, _DOMAIN, _MAJOR, _MINOR = 13, 16, 33, 50, 75, 76
_ERROR_LOG, _ERROR_LOG_BYTES = 5, 6
_OUT_OF_MEMORY = 2
_OLDEST_CUDA, _OLDEST_CARD = 10, (7, 5)
# While one job's results are copied and the next one's rows, a third keeps the GPU at work.
JOBS_AT_ONCE = 3
_LARGEST_SPARE = 2**27
_OR_THE_CPU = "or use device='cpu'."


class _Refused(RuntimeError):
    """A call that the driver did not carry out."""


def open_library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


class _Driver:
    def __init__(self) -> None:
        self._library = open_library()
        for name, types in SIGNATURES.items():
            getattr(self._library, name).argtypes = types
        version = self.get("cuDriverGetVersion")
        if 0 < version < 1000 * _OLDEST_CUDA:
            raise InputError(
                f"device is 'gpu', but the NVIDIA driver is for CUDA {version // 1000}."
                f"{version % 1000 // 10}. Install one for {_OLDEST_CUDA}.0 or later, {_OR_THE_CPU}"
            )
        self.call("cuInit", 0)

    def call(self, name: str, *args: Any) -> None:
        function = getattr(self._library, name)
        if (code := function(*args)) == _OUT_OF_MEMORY:
            raise InputError(
                f"device is 'gpu', but it has too little free memory ({name}). Close what else is "
                f"using it, {_OR_THE_CPU} JAX takes most of it at its first array there, unless "
                "XLA_PYTHON_CLIENT_PREALLOCATE=false is set."
            )
        if code:
            text = c_char_p()
            self._library.cuGetErrorString(code, byref(text))
            raise _Refused(f"{name} gave CUDA error {code}: {(text.value or b'unknown').decode()}")

    def get(self, name: str, *args: Any) -> Any:
        """What a function writes through its first argument."""
        result = SIGNATURES[name][0]._type_()
        self.call(name, byref(result), *args)
        return result.value


class Function:
    """A kernel whose arguments all take 8 bytes. Its code is unloaded when this is gone."""

    def __init__(self, gpu: "Gpu", handle: int) -> None:
        self.gpu, self.handle = gpu, handle

    def resident_blocks(self, threads: int) -> int:
        each = self.gpu.driver.get(
            "cuOccupancyMaxActiveBlocksPerMultiprocessor", self.handle, threads, 0
        )
        return int(max(each, 1) * self.gpu.multiprocessors)

    def launch(self, blocks: int, threads: int, arguments: Sequence[int]) -> None:
        values = np.array(arguments, np.uint64)
        places = values.ctypes.data + 8 * np.arange(len(values), dtype=np.uintp)
        shape = (blocks, 1, 1, threads, 1, 1, 0)
        self.gpu.driver.call(
            "cuLaunchKernel", self.handle, *shape, _OWN_STREAM, places.ctypes.data, None
        )


class Gpu:
    """One card. Its methods are for work given to `submit`, whose threads each have a stream. So
    no thread of the caller's has its CUDA context changed, or waits where Ctrl-C is not heard.
    """

    def __init__(self, driver: _Driver, ordinal: int) -> None:
        self.driver, self._handle = driver, driver.get("cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), self._handle)
        self.name = name.value.decode()
        self.hertz, self.multiprocessors = 1000 * self._ask(_KILOHERTZ), self._ask(_MULTIPROCESSORS)
        self.capability = self._ask(_MAJOR), self._ask(_MINOR)
        self.slot = self._ask(_DOMAIN), self._ask(_BUS)
        self._threads, self._context = ThreadPoolExecutor(JOBS_AT_ONCE), None
        self._own = threading.local()
        self._unwanted: list[int] = []

    def _ask(self, attribute: int) -> int:
        return int(self.driver.get("cuDeviceGetAttribute", attribute, self._handle))

    def submit[Result](self, work: Callable[..., Result], *args: Any) -> Future[Result]:
        def run() -> Result:
            if self._context is None:
                self._context = self.driver.get("cuDevicePrimaryCtxRetain", self._handle)
            self.driver.call("cuCtxSetCurrent", self._context)
            return work(*args)

        return self._threads.submit(run)

    def load(self, ptx: bytes, name: str) -> Function:
        with contextlib.suppress(IndexError):
            while True:
                self.driver.call("cuModuleUnload", self._unwanted.pop())
        log = ctypes.create_string_buffer(4096)
        options = (c_int * 2)(_ERROR_LOG, _ERROR_LOG_BYTES)
        values = (c_void_p * 2)(ctypes.addressof(log), len(log))
        try:
            module = self.driver.get("cuModuleLoadDataEx", ptx, 2, options, values)
        except _Refused as error:
            raise RuntimeError(
                f"The NVIDIA driver could not compile this model. Update it, {_OR_THE_CPU} "
                f"{error}. {log.value.decode(errors='replace')}"
            ) from None
        function = Function(self, self.driver.get("cuModuleGetFunction", module, name.encode()))
        weakref.finalize(function, self._unwanted.append, module)
        return function

    @contextlib.contextmanager
    def memory(self, size: int) -> Iterator[int]:
        """The address of that many bytes. Freeing would wait for every stream, so a thread keeps
        its last piece unless it is large.
        """
        address, room = vars(self._own).pop("spare", (0, 0))
        if room < size:
            if address:
                self.driver.call("cuMemFree_v2", address)
            address, room = self.driver.get("cuMemAlloc_v2", size), size
        try:
            yield address
        finally:
            if room > _LARGEST_SPARE:
                self.driver.call("cuMemFree_v2", address)
            else:
                self._own.spare = address, room

    def write(self, address: int, array: np.ndarray) -> None:
        if array.size:
            data = np.ascontiguousarray(array)
            self.driver.call(
                "cuMemcpyHtoDAsync_v2", address, data.ctypes.data, data.nbytes, _OWN_STREAM
            )
            self.wait()

    def wait(self) -> None:
        self.driver.call("cuStreamSynchronize", _OWN_STREAM)

    def read(self, address: int, into: np.ndarray) -> np.ndarray:
        """Fill a contiguous array, once all that this thread has launched is done."""
        self.wait()  # a copy that waited instead would hold up those of other threads
        if into.size:
            self.driver.call(
                "cuMemcpyDtoHAsync_v2", into.ctypes.data, address, into.nbytes, _OWN_STREAM
            )
            self.wait()
        return into


@functools.cache
def gpus() -> tuple[Gpu, ...]:
    """Those that can run the kernels, in an order on which all processes agree."""
    try:
        driver = _Driver()
        found = [Gpu(driver, ordinal) for ordinal in range(driver.get("cuDeviceGetCount"))]
    except OSError:
        raise InputError(
            f"device is 'gpu', but there is no NVIDIA driver. Install one, {_OR_THE_CPU}"
        ) from None
    except _Refused as error:
        raise InputError(
            f"device is 'gpu', but the NVIDIA driver offers none ({error}). Check `nvidia-smi` and "
            f"CUDA_VISIBLE_DEVICES, {_OR_THE_CPU}"
        ) from None
    if usable := [gpu for gpu in found if gpu.capability >= _OLDEST_CARD]:
        return tuple(sorted(usable, key=lambda gpu: gpu.slot))
    raise InputError(
        f"device is 'gpu', but none of {[gpu.name for gpu in found]} has compute capability "
        f"{_OLDEST_CARD[0]}.{_OLDEST_CARD[1]} or later. Give engine='xla', {_OR_THE_CPU}"
    )
