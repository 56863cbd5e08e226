"""The script that runs torch's extension builder, given the arguments of `cpp_extension.load` as JSON.

It has a process of its own because the builder, and asking for the GPUs' architectures, initialise CUDA,
after which the importing program could no longer fork.
"""

import json
import os
import subprocess
import sys
from typing import Any

import setuptools
import torch
from torch.utils import cpp_extension


def architecture_flags() -> list[str]:
    """Machine code for the GPUs present, and PTX for any other, including one that is newer than nvcc."""
    present = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
    known = subprocess.check_output([f"{cpp_extension.CUDA_HOME}/bin/nvcc", "--list-gpu-code"], text=True)
    numbers = [f"{major}{minor}" for major, minor in sorted(present) if f"sm_{major}{minor}" in known.split()]
    native = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
    return [*native, "-gencode=arch=compute_75,code=compute_75"]


def build_without_ninja(arguments: dict[str, Any]) -> None:
    """One file at a time, for `pip install --no-build-isolation`, which runs before ninja is installed."""
    kind = cpp_extension.CUDAExtension if arguments["with_cuda"] else cpp_extension.CppExtension
    extension = kind(
        arguments["name"],
        arguments["sources"],
        include_dirs=arguments["extra_include_paths"],
        extra_compile_args={"cxx": arguments["extra_cflags"], "nvcc": arguments["extra_cuda_cflags"]},
        extra_link_args=arguments["extra_ldflags"],
    )
    command = cpp_extension.BuildExtension.with_options(use_ninja=False, no_python_abi_suffix=True)
    setuptools.setup(
        ext_modules=[extension],
        cmdclass={"build_ext": command},
        script_args=["build_ext", "--build-lib", arguments["build_directory"]],
    )


def main() -> None:
    arguments = json.loads(sys.argv[1])
    if arguments["with_cuda"] and not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        arguments["extra_cuda_cflags"] += architecture_flags()
    if cpp_extension.is_ninja_available():
        # This also imports the result, so a binary that cannot load is not cached.
        cpp_extension.load(**arguments, verbose=True)
    else:
        build_without_ninja(arguments)


if __name__ == "__main__":
    main()
