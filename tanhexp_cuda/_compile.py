"""The script that runs torch's extension builder, given its arguments as JSON.

It has a process of its own because the builder, and asking for the GPUs' architectures, initialise CUDA,
after which the importing program could no longer fork.
"""

import json
import os
import subprocess
import sys

import torch
from torch.utils import cpp_extension


def main() -> None:
    arguments = json.loads(sys.argv[1])
    if arguments["with_cuda"] and not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        present = {torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())}
        compilable = known_architectures(cpp_extension.CUDA_HOME)
        native = sorted({f"{major}{minor}" for major, minor in present} & compilable)
        arguments["extra_cuda_cflags"] += [
            *(f"-gencode=arch=compute_{number},code=sm_{number}" for number in native),
            "-gencode=arch=compute_75,code=compute_75",
        ]
    # This also imports the result, so a binary that cannot load is never cached.
    cpp_extension.load(**arguments, verbose=True)


def known_architectures(toolkit: str | None) -> set[str]:
    """A GPU that is newer than nvcc is left to the PTX."""
    listing = subprocess.check_output([f"{toolkit}/bin/nvcc", "--list-gpu-code"], text=True)
    return {name.removeprefix("sm_") for name in listing.split()}


if __name__ == "__main__":
    main()
