"""Compiles the CUDA source on standard input for the CPU, into the library that EMULATOR_KERNEL names."""

import os
import re
import subprocess
import sys
from pathlib import Path

# kernel.h has its own of what these declare.
source = re.sub(r"#include.*|extern __shared__.*", "", sys.stdin.read())
source = re.sub(
    r"(?s)(template <[^\n]*>\n)?inline __device__ void\n__(cp_async|ldmatrix|mma).*?\n *}", "", source
)
name = re.search(r"__launch_bounds__\(\d+\)\s*(\w+)", source)[1]
command = ["c++", "-std=c++17", "-O1", "-w", "-fno-strict-aliasing", "-shared", "-fPIC"]
command += [f"-DHAS_BARRIERS={int('sync' in source)}", "-include", Path(__file__).with_name("kernel.h")]
command += ["-x", "c++", "-", "-o", os.environ["EMULATOR_KERNEL"]]
subprocess.run(command, input=f"{source}\nstatic void kernel() {{ call({name}); }}", text=True, check=True)
