"""Reads ptxas's log and the SASS of a program, as spills and serialised MMAs are silent."""

import importlib.metadata
import re
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from twofold.common.program import Program, trace


@dataclass(frozen=True)
class Inspection:
    registers: int  # per thread, at launch
    local_bytes: int  # stack frame and spills
    warnings: tuple[str, ...]  # ptxas's C75xx family: serialised or repaired wgmma
    cubin: bytes

    def sass(self) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            return subprocess.check_output([_nvdisasm(), "-c", file.name], text=True)


def inspect_program(program: Program, arch: int) -> Inspection:
    """Compiles `program` afresh and reads ptxas's log. Needs no GPU."""
    with tempfile.TemporaryDirectory() as folder:
        remarks = Path(folder, "ptxas.yaml")
        options = f"--dump-dir {folder} --keep-cubin --ptxas-options -v"
        trace(program, arch, f"{options} --remark-filter ptxas --remark-output {remarks}")
        log = remarks.read_text()
        return Inspection(
            registers=max(map(int, re.findall(r"Used (\d+) registers", log))),
            local_bytes=max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill)", log))),
            warnings=tuple(re.findall(r"\(C75\d\d\).*", log)),
            cubin=next(Path(folder).glob("*.cubin")).read_bytes(),
        )


def _nvdisasm() -> str:
    for wheel in importlib.metadata.distributions(name="nvidia-cuda-nvdisasm"):
        for file in wheel.files or ():
            if file.name == "nvdisasm":
                return str(file.locate())
    if found := shutil.which("nvdisasm"):
        return found
    raise RuntimeError("reading SASS needs nvdisasm: pip install nvidia-cuda-nvdisasm")
