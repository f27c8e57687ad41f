"""Runs each variant on an emulated CPU that has no later one, where an instruction too new is fatal.

The emulated processes load no OpenMP runtime, so they also test the kernels' own threads.
"""

import importlib.metadata
import os
import platform
import sys
import types
from pathlib import Path

from proxy import Server

BUILD = Path(__file__).parents[3] / "build"
ARM_CPUS = {"neon_bf16": "max,pauth=off", "neon_dot": "neoverse-n1", "neon": "cortex-a53"}
# qemu has no AVX-512. x86 runs the installed build, so only on an x86 host.
X86_CPUS = {"avx2": "Haswell,check=off", "generic": "qemu64"} if platform.machine() == "x86_64" else {}


class EmulatedNative(types.ModuleType):
    """`_native` as the tests import it. It lists the variants of every CPU, and leaves the rest to one."""

    variant = "neon_bf16"

    def __init__(self):
        super().__init__("kvpass.kernels.cpu._native")
        self.arm_build, self.servers = None, {}

    def supported_variants(self):
        return [*ARM_CPUS, *X86_CPUS]

    def on(self, cpu):
        if cpu not in self.servers:
            if cpu in ARM_CPUS.values():
                python, folder = [BUILD / "arm-python/python"], self.arm_build
            else:
                python = ["qemu-x86_64", sys.executable, "-I"]
                folder = importlib.metadata.distribution("kvpass").locate_file("kvpass/kernels/cpu")
            self.servers[cpu] = Server(python, os.fspath(folder), {"QEMU_CPU": cpu})
        return self.servers[cpu].native

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.on((ARM_CPUS | X86_CPUS)[self.variant]), name)


native = EmulatedNative()
