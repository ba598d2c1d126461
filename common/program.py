"""A program is DSL code with its compile-time choices made: one binary, for every shape."""

import contextlib
import logging
import os
import platform
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from inspect import signature
from pathlib import Path
from typing import Any, ClassVar

import cutlass
import tvm_ffi
from cutlass import cute
from cutlass._mlir import ir
from cutlass.cutlass_dsl import CuTeDSL

from twofold.common.dsl.utils import symbolic
from twofold.common.jit import cache
from twofold.common.jit.sources import class_fingerprint, library_fingerprint

Launch = Callable[..., None]

log = logging.getLogger("twofold")

# LLVM's name for the least CPU of each architecture, and a feature that it has.
_BASELINE_CPUS = {"x86_64": ("x86-64", "+sse2"), "aarch64": ("generic", "+neon")}

# The DSL traces into global state, so one thread compiles at a time. A fork waits for that thread:
# the child would inherit a held lock and half a trace, with no thread to finish either.
_compiler_lock = threading.RLock()
os.register_at_fork(
    before=_compiler_lock.acquire,
    after_in_parent=_compiler_lock.release,
    after_in_child=_compiler_lock.release,
)
_loaded: dict[tuple["Program", int, str], Launch] = {}
_printing_ir = False


class Fingerprinted:
    """A base whose subclasses hash their source when defined, as the file may be edited later."""

    fingerprint: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        inherited = (getattr(base, "fingerprint", "") for base in cls.__bases__)
        cls.fingerprint = "".join(inherited) + class_fingerprint(cls)


class Program(Fingerprinted):
    """The base of programs: frozen dataclasses with a `@cute.jit` `__call__` that launches.

    The fields are the compile-time choices. Their `repr` is part of the cache key.
    """

    __call__: Callable[..., None]

    def arguments(self) -> tuple[Any, ...]:
        """Symbolic stand-ins for the arguments of `__call__`, by default from its annotations."""
        return tuple(symbolic(x.annotation) for x in signature(self.__call__).parameters.values())

    def compile_effort(self) -> int:
        """A rank, higher for the programs that take longest to compile."""
        return 1


def target_name(arch: int) -> str:
    """From Hopper on, the "a" targets unlock the instructions that only one architecture has."""
    return f"sm_{arch}a" if arch >= 90 else f"sm_{arch}"


def trace(program: Program, arch: int, options: str = "") -> Any:
    """Compiles `program`, past the cache. Needs no GPU."""
    options = f"--enable-tvm-ffi --gpu-arch {target_name(arch)} {options}"
    with _compiler_lock:
        return cute.compile(program, *program.arguments(), options=options, no_jit_engine=True)


def entry_name(program: Program, arch: int, salt: str = "") -> str:
    key = (
        (program, arch, salt, program.fingerprint, library_fingerprint()),
        (cutlass.__version__, cutlass.CUDA_VERSION, tvm_ffi.__version__, platform.machine()),
    )
    return f"{type(program).__name__}-sm{arch}-{cache.digest_of(key)}.o"


def build(program: Program, arch: int, salt: str = "") -> bytes:
    """The program's object code, from the disk cache or the compiler. Needs no GPU."""

    def compile_object(reason: str) -> bytes:
        start = time.perf_counter()
        with _compiler_lock, tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "kernel.o")
            compiled = trace(program, arch)
            _target_baseline_cpu(compiled.ir_module)
            compiled.export_to_c(str(path), function_name="kernel")
            seconds = time.perf_counter() - start
            log.info("compiled for sm_%d in %.1f s, as %s: %r", arch, seconds, reason, program)
            return path.read_bytes()

    if _printing_ir:
        return compile_object("its IR was asked for")
    return cache.fetch(entry_name(program, arch, salt), compile_object)


def _target_baseline_cpu(module: Any) -> None:
    """Has the host code that launches a kernel built for any CPU of this architecture.

    The DSL builds it for this very CPU, and refuses `--host-target` with tvm-ffi. A cache filled
    with AVX-512 would then kill a server without it. LLVM lets each function name its own target.
    """
    cpu, feature = _BASELINE_CPUS[platform.machine()]
    with module.context:
        features = ir.Attribute.parse(f'#llvm.target_features<["{feature}"]>')
        for op in module.body.operations:
            if op.operation.name == "llvm.func":
                op.attributes["target_cpu"] = ir.StringAttr.get(cpu)
                op.attributes["target_features"] = features


def load(program: Program, arch: int, salt: str = "") -> Launch:
    """The program as a function of positional arguments."""
    key = program, arch, salt
    if key not in _loaded:
        code = build(program, arch, salt)
        # The loader wants a path. Giving it a copy means it sees exactly the bytes we verified.
        with _compiler_lock, tempfile.NamedTemporaryFile(suffix=".o") as file:
            file.write(code)
            file.flush()
            module = cute.runtime.load_module(file.name, enable_tvm_ffi=True)
            _loaded.setdefault(key, module["kernel"])
    return _loaded[key]


@contextlib.contextmanager
def printing_ir() -> Iterator[None]:
    """Inside, programs are compiled past the cache, and the DSL prints their IR to stdout."""
    global _printing_ir
    settings = CuTeDSL._get_dsl().envar
    before = _printing_ir, settings.print_ir
    _printing_ir = settings.print_ir = True
    _loaded.clear()
    try:
        yield
    finally:
        _printing_ir, settings.print_ir = before
