// The border between torch and the CUDA kernels.
#pragma once

#include <cstddef>
#include <functional>

#include "ops/list.h"

namespace tanhexp::cuda {

struct Context {
  void* stream;
  int multiprocessors;
  // Called at most once. The memory must last until the stream has run what was launched.
  std::function<void*(size_t bytes)> allocate;
};

// Each dtype has a source file of its own, so that the dtypes compile in parallel.
void run_float16(const AnyPass& pass, const Problem& problem, const Context& context);
void run_bfloat16(const AnyPass& pass, const Problem& problem, const Context& context);
void run_float32(const AnyPass& pass, const Problem& problem, const Context& context);
void run_float64(const AnyPass& pass, const Problem& problem, const Context& context);
void run_float32(const Folds& folds, const Context& context);
void run_float64(const Folds& folds, const Context& context);

// One of the kernels, for asking CUDA about. All the kernels are compiled for the same architectures.
const void* any_kernel();

inline void run(const AnyPass& pass, const Problem& problem, const Context& context) {
  switch (problem.dtype) {
    case DType::kFloat16:
      return run_float16(pass, problem, context);
    case DType::kBFloat16:
      return run_bfloat16(pass, problem, context);
    case DType::kFloat32:
      return run_float32(pass, problem, context);
    case DType::kFloat64:
      return run_float64(pass, problem, context);
  }
}

inline void run(const Folds& folds, const Context& context) {
  folds.dtype == DType::kFloat32 ? run_float32(folds, context) : run_float64(folds, context);
}

}  // namespace tanhexp::cuda
