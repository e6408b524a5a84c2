"""Builds the `fastseg._native` extension through CMakeLists.txt. All metadata is in pyproject.toml."""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


def cuda_options() -> list[str]:
    """Prefers the nvcc of NVIDIA's wheels, then the one on PATH. FASTSEG_CUDA=0 builds without CUDA."""
    if os.environ.get("FASTSEG_CUDA") == "0":
        return []
    for folder in sys.path:
        toolkit = Path(folder, "nvidia", "cu13")
        if (toolkit / "bin" / "nvcc").exists():
            return [f"-DCMAKE_CUDA_COMPILER={toolkit}/bin/nvcc", f'-DCMAKE_CUDA_FLAGS=-L"{toolkit}/lib"']
    nvcc = shutil.which("nvcc")
    return [f"-DCMAKE_CUDA_COMPILER={nvcc}"] if nvcc else []


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        options = [
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *cuda_options(),
        ]
        # A kept CMake cache would point into the previous, deleted, isolated build environment.
        with tempfile.TemporaryDirectory() as build:
            self.spawn(["cmake", "-S", str(Path(__file__).resolve().parent), "-B", build, *options])
            self.spawn(["cmake", "--build", build, "--parallel"])


setup(ext_modules=[Extension("fastseg._native", sources=[])], cmdclass={"build_ext": CMakeBuild})
