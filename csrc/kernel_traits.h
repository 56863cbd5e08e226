// What differs between the CPU and the CUDA kernels, for the ops that run them. _native/traits.py is the
// same for Python.
#pragma once

namespace tanhexp {

struct KernelTraits {
  // Whether computing a value again is cheaper than writing it to memory and reading it back.
  bool prefers_recomputing;
};

constexpr KernelTraits kCudaTraits{/*prefers_recomputing=*/true};

// The traits of the kernels that take CPU tensors. The definition is beside that of run_on_cpu.
extern const KernelTraits kCpuTraits;

}  // namespace tanhexp
