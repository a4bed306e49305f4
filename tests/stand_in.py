"""A stand-in for NVIDIA's driver, which runs each kernel's own IR on the CPU.

Threads run one after another, as warps of one. Its clock ticks once for each reading.
"""

import contextlib
import ctypes
import re
import threading
import time
from collections import Counter
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from unittest import mock

import numpy as np

from adaptivectl import InputError
from adaptivectl.compiler.targets._cache import cached_object_code
from adaptivectl.compiler.targets._machine import Library, host
from adaptivectl.compiler.targets.ptx import _cuda, _kernel
from adaptivectl.engine.backends import _batch

HARDWARE = """
@thread = internal global i32 0
@block = internal global i32 0
@ticks = internal global i64 0
define internal i32 @read.ptx.sreg.tid.x() { %v = load i32, ptr @thread  ret i32 %v }
define internal i32 @read.ptx.sreg.ctaid.x() { %v = load i32, ptr @block  ret i32 %v }
define internal i64 @read.ptx.sreg.clock64() {
  %v = atomicrmw add ptr @ticks, i64 1 monotonic
  ret i64 %v
}
define internal i32 @vote.ballot.sync(i32, i1 %mine) { %v = zext i1 %mine to i32  ret i32 %v }
define internal float @rcp.approx.ftz.f(float %x) { %v = fdiv float 1.0, %x  ret float %v }
define internal double @rcp.approx.ftz.d(double %x) {
  %bits = bitcast double %x to i64
  %upper = and i64 %bits, -4294967296
  %short = bitcast i64 %upper to double
  %exact = fdiv double 1.0, %short
  %all = bitcast double %exact to i64
  %kept = and i64 %all, -4294967296
  %rough = bitcast i64 %kept to double
  ret double %rough
}
define void @launch(ptr %places, i32 %blocks, i32 %threads) {
entry:
  %total = mul i32 %blocks, %threads
  LOADS
  br label %loop
loop:
  %k = phi i32 [0, %entry], [%next, %loop]
  %b = udiv i32 %k, %threads
  %t = urem i32 %k, %threads
  store i32 %b, ptr @block
  store i32 %t, ptr @thread
  call void CALL
  %next = add i32 %k, 1
  %more = icmp ult i32 %next, %total
  br i1 %more, label %loop, label %exit
exit:
  ret void
}
"""
LOAD = """%at{k} = getelementptr ptr, ptr %places, i64 {k}
  %place{k} = load ptr, ptr %at{k}
  %value{k} = load {kind}, ptr %place{k}"""

# Written from cuda.h apart from the product's own table, so that a slip in either shows.
INT, POINTER_OUT = POINTER(c_int), POINTER(c_void_p)
HEADER = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [INT],
    "cuGetErrorString": [c_int, POINTER(c_char_p)],
    "cuDeviceGetCount": [INT],
    "cuDeviceGet": [INT, c_int],
    "cuDeviceGetName": [c_void_p, c_int, c_int],
    "cuDeviceGetAttribute": [INT, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER_OUT, c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuModuleLoadDataEx": [POINTER_OUT, c_char_p, c_uint, INT, POINTER_OUT],
    "cuModuleGetFunction": [POINTER_OUT, c_void_p, c_char_p],
    "cuModuleUnload": [c_void_p],
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": [INT, c_void_p, c_int, c_size_t],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p],
    "cuStreamSynchronize": [c_void_p],
}
INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT, INVALID_PTX, ILLEGAL_ADDRESS = 1, 2, 201, 218, 700
GUARD = 4096


def for_the_cpu(ir):
    name, parameters = re.search(r"ptx_kernel void (@\w+)\((.*?)\)( #0)? {", ir, re.S).group(1, 2)
    kinds = ["ptr addrspace(1)" if "ptr" in each else "i64" for each in parameters.split(",")]
    loads = "\n".join(LOAD.format(k=k, kind=kind) for k, kind in enumerate(kinds))
    call = f"{name}({', '.join(f'{kind} %value{k}' for k, kind in enumerate(kinds))})"
    ir = re.sub(r'declare \w+ @llvm.nvvm.*|ptx_kernel|syncscope\("device"\)', "", ir)
    return ir.replace("@llvm.nvvm.", "@") + HARDWARE.replace("LOADS", loads).replace("CALL", call)


class Driver:
    """Each of its methods is the driver's function of that name. `failures` gives the code that
    any of them returns instead, and `edit` changes the IR that is run.
    """

    def __init__(self, cards=1, version=13000, capability=(9, 0), memory=2**30, kilohertz=2):
        self.cards, self.version, self.memory = cards, version, memory
        self.attributes = {13: kilohertz, 16: 1, 50: 0, 75: capability[0], 76: capability[1]}
        self.sources, self.modules, self.buffers, self.failures = {}, [], {}, {}
        self.launches, self.bytes_moved, self.edit, self.delay = Counter(), 0, lambda ir: ir, 0
        self.own, self.lock = threading.local(), threading.Lock()
        self.library = mock.NonCallableMock(list(HEADER))
        for name, types in HEADER.items():
            setattr(self.library, name, ctypes.CFUNCTYPE(c_int, *types)(self.entry(name)))

    def entry(self, name):
        def run(*args):
            needs_context = re.match("cu(Mem|Module|Launch|Stream|Occupancy)", name)
            if needs_context and not hasattr(self.own, "card"):
                return INVALID_CONTEXT
            with self.lock:
                return self.failures.get(name) or getattr(self, name)(*args) or 0

        return run

    def cuInit(self, flags):
        return 0 if self.cards else 100

    def cuDriverGetVersion(self, version):
        version[0] = self.version

    def cuGetErrorString(self, code, text):
        text[0] = b"as the stand-in says"

    def cuDeviceGetCount(self, count):
        count[0] = self.cards

    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    def cuDeviceGetName(self, name, size, device):
        ctypes.memmove(name, b"Stand-in\0", 9)

    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = (self.attributes | {33: device})[attribute]

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = device + 1

    def cuCtxSetCurrent(self, context):
        self.own.card = context - 1

    def cuModuleLoadDataEx(self, module, ptx, count, options, values):
        if ptx not in self.sources:
            log = values[options[:count].index(5)]
            ctypes.memmove(log, b"line 1: unknown\0", 16)
            return INVALID_PTX
        code = cached_object_code(for_the_cpu(self.edit(self.sources[ptx])), host())
        self.modules.append((self.own.card, ptx, Library(code, host())))
        module[0] = len(self.modules)

    def cuModuleGetFunction(self, function, module, name):
        function[0] = module
        return 0 if b".entry " + name + b"(" in self.modules[module - 1][1] else 500

    def cuModuleUnload(self, module):
        self.modules[module - 1] = None

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, blocks, function, threads, shared):
        blocks[0] = 2

    def cuMemAlloc_v2(self, address, size):
        if size + sum(len(memory) - GUARD for _, memory in self.buffers.values()) > self.memory:
            return OUT_OF_MEMORY
        memory = np.full(size + GUARD, 0xA5, np.uint8)
        address[0] = memory.ctypes.data
        self.buffers[memory.ctypes.data] = self.own.card, memory

    def cuMemFree_v2(self, address):
        return 0 if self.buffers.pop(address, None) else INVALID_VALUE

    def copy(self, target, source, size, on_card):
        for base, (card, memory) in self.buffers.items():
            if card == self.own.card and base <= on_card <= base + len(memory) - GUARD - size:
                ctypes.memmove(target, source, size)
                self.bytes_moved += size
                return 0
        return INVALID_VALUE

    def cuMemcpyHtoDAsync_v2(self, target, source, size, stream):
        return self.copy(target, source, size, target)

    def cuMemcpyDtoHAsync_v2(self, target, source, size, stream):
        return self.copy(target, source, size, source)

    def cuLaunchKernel(self, function, blocks, _y, _z, threads, _v, _w, shared, stream, places, _):
        card, _, library = self.modules[function - 1]
        if card != self.own.card or not blocks:
            return INVALID_VALUE
        library.function("launch", c_void_p, c_uint, c_uint)(places, blocks, threads)
        self.launches[card] += 1
        time.sleep(self.delay)

    def cuStreamSynchronize(self, stream):
        spoilt = any((memory[-GUARD:] != 0xA5).any() for _, memory in self.buffers.values())
        return ILLEGAL_ADDRESS if spoilt else 0


def has_gpu():
    with contextlib.suppress(InputError):
        return bool(_cuda.gpus())
    return False


def forget_gpus():
    for cached in (_cuda.gpus, _kernel._helper, _batch._compile):
        cached.cache_clear()


@contextlib.contextmanager
def stand_in(**options):
    """The driver that `device="gpu"` finds meanwhile."""
    driver = Driver(**options)

    def noted(ir, target):
        ptx = cached_object_code(ir, target)
        driver.sources[ptx] = ir
        return ptx

    forget_gpus()
    with (
        mock.patch.object(_cuda, "open_library", lambda: driver.library),
        mock.patch.object(_kernel, "cached_object_code", noted),
    ):
        try:
            yield driver
        finally:
            forget_gpus()
