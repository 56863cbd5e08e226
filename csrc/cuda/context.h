// The border between torch and the CUDA kernels.
#pragma once

#include <cstddef>
#include <functional>

#include "geometry.h"

namespace tanhexp::cuda {

struct Context {
  void* stream;
  int multiprocessors;
  // Called at most once. The memory must last until the stream has run what was launched.
  std::function<void*(size_t bytes)> allocate;
};

// Each has a source file of its own, so that they compile in parallel.
void run_float16(const Problem& problem, const Context& context);
void run_bfloat16(const Problem& problem, const Context& context);
void run_float32(const Problem& problem, const Context& context);
void run_float64(const Problem& problem, const Context& context);

inline void run(const Problem& problem, const Context& context) {
  switch (problem.dtype) {
    case DType::kFloat16:
      return run_float16(problem, context);
    case DType::kBFloat16:
      return run_bfloat16(problem, context);
    case DType::kFloat32:
      return run_float32(problem, context);
    case DType::kFloat64:
      return run_float64(problem, context);
  }
}

}  // namespace tanhexp::cuda
