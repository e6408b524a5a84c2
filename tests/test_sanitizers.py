"""The tests of the C++ kernels, again, on a build with AddressSanitizer and UBSan."""

import faulthandler
import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT

FLAGS = "-g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
TESTS = [
    "test_cpu_conv.py",
    "test_crew.py",
    "test_layers.py",
    "test_ends.py",
    "test_segment.py",
    "test_yuv.py",
]


@pytest.mark.exhaustive
def test_the_cpu_kernels_under_sanitizers(tmp_path):
    pybind11 = pytest.importorskip("pybind11")
    if not (sys.platform == "linux" and shutil.which("cmake") and shutil.which("g++")):
        pytest.skip("needs CMake and GCC on Linux")
    # It takes minutes, and the tests that it runs keep their own limit.
    faulthandler.cancel_dump_traceback_later()

    package, build = tmp_path / "fastseg", tmp_path / "build"
    shutil.copytree(ROOT / "fastseg", package, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    options = {
        "CMAKE_BUILD_TYPE": "Debug",
        "CMAKE_CXX_COMPILER": "g++",
        "CMAKE_CXX_FLAGS_DEBUG": FLAGS,
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": package,
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    subprocess.run(
        ["cmake", "-S", ROOT, "-B", build, *(f"-D{k}={v}" for k, v in options.items())], check=True
    )
    subprocess.run(["cmake", "--build", build, "--parallel", "2"], check=True)

    # Python itself is not built for either runtime, and ASan must see C++ exceptions from the start.
    runtimes = (
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    environment = os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1",
        "PYTHONPATH": str(tmp_path),
        "CUDA_VISIBLE_DEVICES": "",
    }

    def python(*arguments):
        return subprocess.run([sys.executable, *arguments], cwd=tmp_path, env=environment).returncode

    assert python("-c", f"import fastseg._native as n; assert n.__file__.startswith({str(package)!r})") == 0
    assert python("-m", "pytest", "-q", "--capture=sys", *(ROOT / "tests" / name for name in TESTS)) == 0
