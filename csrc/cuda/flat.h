// The kernel for dense tensors with no channels and no sums. With so little to do for each element,
// the other kernels' index arithmetic would be a large share of the work.
#pragma once

#include "cuda/plan.h"

namespace tanhexp::cuda {

template <class Format>
struct Flat {
  static constexpr int kLanes = Format::kWidestPack;
  static constexpr int kPacksPerThread = kLanes > 1 ? 2 : 4;
  static constexpr int kBlockElements = kThreads * kPacksPerThread * kLanes;
};

// A walk of one round needs no loop, nor the registers that a loop would take.
template <int kPacks>
struct OneRound : StraightWalk<kPacks> {
  bool finished = false;

  TANHEXP_INLINE bool done() const { return finished; }
  TANHEXP_INLINE void next() { finished = true; }
};

// The block takes `count` packs of kLanes from element `start` on, one to each thread in turn.
template <int kLanes, class Walk, class Pass, class Format>
TANHEXP_INLINE void run_span(Worker<Pass, Format, 1>& worker, const Problem& problem, int64_t start,
                             unsigned count) {
  using Stored = typename Format::Stored;
  Walk walk;
  walk.at = addresses<Pass, Stored>(problem, 0, start + threadIdx.x * kLanes);
  walk.stride = distances<Pass, Stored>(problem, 0, kThreads * kLanes);
  walk.packs_left = (count + kThreads - 1 - threadIdx.x) / kThreads;
  worker.template run<kLanes>(problem, walk);
}

template <class Pass, class Format>
__global__ void __launch_bounds__(kThreads) flat_kernel(Pass pass, DividedProblem problem, bool aligned) {
  using Plan = Flat<Format>;
  Worker<Pass, Format, 1> worker;
  const Coefficients& given = pass.coefficients;
  if (given.alpha.size == 0 && given.a.size == 0) {
    // Numbers skip the reading of any dtype, which would add a seventh to the kernel's instructions.
    using Real = typename Format::Real;
    const Real sources[] = {static_cast<Real>(given.alpha.number), static_cast<Real>(given.a.number)};
    pass.derive(sources, worker.values[0]);
  } else {
    load_values<Format>(pass, problem, {0, 0}, worker.values[0]);
  }
  const int64_t start = int64_t{blockIdx.x} * Plan::kBlockElements, rest = problem.geometry.inner - start;
  const unsigned elements = rest < Plan::kBlockElements ? static_cast<unsigned>(rest) : Plan::kBlockElements;
  const unsigned packs = aligned ? elements / Plan::kLanes : 0, packed = packs * Plan::kLanes;
  run_span<Plan::kLanes, OneRound<Plan::kPacksPerThread>>(worker, problem, start, packs);
  if constexpr (Plan::kLanes > 1) {
    if (packed == elements) return;
    run_span<1, StraightWalk<kMostPacksPerRound>>(worker, problem, start + packed, elements - packed);
  }
}

template <class Pass, class Format>
void launch_flat(const Pass& pass, const DividedProblem& problem, const Context& context) {
  using Plan = Flat<Format>;
  launch(flat_kernel<Pass, Format>, ceil_div(problem.geometry.inner, Plan::kBlockElements), kThreads,
         context.stream, pass, problem,
         aligned_from_start<Pass, typename Format::Stored>(problem, Plan::kLanes));
}

}  // namespace tanhexp::cuda
