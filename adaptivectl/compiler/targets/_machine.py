"""Turns LLVM IR into code for a processor, and loads it."""

import ctypes
import functools
from typing import Any, NamedTuple

import llvmlite.binding as llvm


class Target(NamedTuple):
    """A processor, in LLVM's terms."""

    triple: str
    cpu: str
    features: str

    @property
    def lanes(self) -> int:
        """How many float64 values one register holds."""
        features = self.features.split(",")
        return 8 if "+avx512f" in features else 4 if "+avx" in features else 2

    @property
    def is_gpu(self) -> bool:
        return self.triple.startswith("nvptx")

    def machine(self) -> Any:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        return llvm.Target.from_triple(self.triple).create_target_machine(
            cpu=self.cpu, features=self.features, opt=2, jit=not self.is_gpu
        )


# The oldest card that is served. The driver compiles this PTX for any later one.
GPU = Target("nvptx64-nvidia-cuda", "sm_75", "")


@functools.cache
def host() -> Target:
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def object_code(ir: str, target: Target) -> bytes:
    """For a GPU, it is PTX."""
    # The graph has shared and folded what there is, so LLVM's IR passes would only cost time.
    module = llvm.parse_assembly(ir, llvm.create_context())
    module.triple = target.triple
    # Unwinding tables go into a registry that XLA's code shares, which overlapping ones corrupt.
    for function in module.functions:
        function.add_function_attribute("nounwind")
    module.verify()
    machine = target.machine()
    if not target.is_gpu:
        return bytes(machine.emit_object(module))
    module.data_layout = str(machine.target_data)
    return str(machine.emit_assembly(module)).encode()


class Library:
    """Object code, loaded into this process for as long as this object lives. It can be pickled,
    with its functions.
    """

    def __init__(self, code: bytes, target: Target) -> None:
        self._source, machine = (code, target), target.machine()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def __reduce__(self) -> Any:
        return Library, self._source

    def function(self, name: str, *argument_types: Any) -> Any:
        """A callable that releases the GIL while it runs."""
        entry = ctypes.CFUNCTYPE(None, *argument_types)(self._engine.get_function_address(name))
        function = _Function(entry)
        function.recipe = self.function, (name, *argument_types)
        return function


class _Function(functools.partial[None]):
    recipe: Any

    def __reduce__(self) -> Any:
        return self.recipe
