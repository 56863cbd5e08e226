// The kernel for dense tensors with no channels and no sums. With so little to do for each element,
// the other kernels' index arithmetic would be a large share of the work.
#pragma once

#include "cuda/context.h"
#include "cuda/plan.h"

namespace tanhexp::cuda {

constexpr int kFlatUnroll = 2;

template <class Pass, class Format>
__global__ void __launch_bounds__(kThreads) flat_kernel(Problem problem, Alignment aligned, int phase) {
  constexpr int kLanes = Format::kWidestPack;
  Worker<Pass, Format, kLanes, 1> worker;
  Pass::template load_channel<Format>(problem, 0, worker.values[0]);
  int64_t column = (int64_t{blockIdx.x} * kFlatUnroll * kThreads + threadIdx.x) * kLanes - phase;
  Site sites[kFlatUnroll];
  TANHEXP_UNROLL
  for (Site& site : sites) {
    site = {0, column, column < 0 ? phase : 0, lanes_before<kLanes>(problem.geometry.inner - column)};
    column += kThreads * kLanes;
  }
  worker.run(problem, aligned, sites);
}

template <class Pass, class Format>
void launch_flat(const Problem& problem, const Context& context) {
  using Stored = typename Format::Stored;
  constexpr int kLanes = Format::kWidestPack;
  const int phase = phase_of<Stored, kLanes>(problem);
  const int64_t count = problem.geometry.inner;
  launch(flat_kernel<Pass, Format>, ceil_div(count + phase, kFlatUnroll * kThreads * kLanes), kThreads,
         context.stream, problem, alignment_of<Pass, Stored, kLanes>(problem, count, phase), phase);
}

}  // namespace tanhexp::cuda
