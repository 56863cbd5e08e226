// The kernel for long runs of one channel: a team of threads, usually a warp, takes one slice of a
// channel's packs, so that a thread needs only one set of values and sums.
#pragma once

#include "cuda/plan.h"
#include "cuda/totals.h"

namespace tanhexp::cuda {

template <class Format>
struct Planes {
  static constexpr int kLanes = Format::kWidestPack;
  static constexpr int kUnroll = 2;
  static constexpr int kSteps = 16;

  Alignment aligned;
  bool whole;  // Whether every pack is whole and aligned.
  Deal steps;
  int phase;
  int team_bits;
  int64_t slices;  // Of each channel.
  int64_t packs;   // That a plane can touch.
  // From one of a thread's packs to its next.
  int64_t row_step, pack_step;
};

// The launch bound asks for as many resident blocks as leave enough registers not to spill.
template <class Pass, class Format>
__global__ void __launch_bounds__(kThreads, Pass::kInputs > 2 || sizeof(typename Format::Real) == 8 ? 2 : 3)
    planes_kernel(Problem problem, Planes<Format> plan, Partials<typename Format::Real> partials) {
  constexpr int kLanes = Planes<Format>::kLanes;
  const Geometry& shape = problem.geometry;
  const int member = threadIdx.x & ((1 << plan.team_bits) - 1);
  const int64_t team =
      (in_walking_order<Pass>(blockIdx.x, gridDim.x) * kThreads + threadIdx.x) >> plan.team_bits;
  const int64_t channel = quotient(team, plan.slices);
  const int64_t first = ((team - channel * plan.slices) << plan.team_bits) + member;
  int64_t row = quotient(first, plan.packs), pack = first - row * plan.packs;

  Worker<Pass, Format, kLanes, 1> worker;
  if (channel < shape.channels) {
    Pass::template load_channel<Format>(problem, channel, worker.values[0]);
  } else {
    row = shape.outer;  // A spare team still joins its warp's shuffles.
  }
  const int64_t start = channel * shape.inner;
  if (plan.whole && row < shape.outer) {
    const PlaneWalk walk{plan.row_step, plan.pack_step * kLanes, shape.inner, pack * kLanes};
    worker.template run_whole<Planes<Format>::kUnroll>(problem, {row, start + walk.position}, walk,
                                                       plan.steps.count_for(first));
  }
  while (!plan.whole && row < shape.outer) {
    Site sites[Planes<Format>::kUnroll];
    TANHEXP_UNROLL
    for (Site& site : sites) {
      // Packs stay on aligned addresses, so a plane's first and last may stick out of it.
      const int overhang = static_cast<unsigned>(row * shape.width() + start + plan.phase) % kLanes;
      const int64_t offset = pack * kLanes - overhang;
      site = {row, start + offset, pack == 0 ? overhang : 0,
              row >= shape.outer ? 0 : lanes_before<kLanes>(shape.inner - offset)};
      row += plan.row_step;
      pack += plan.pack_step;
      if (pack >= plan.packs) pack -= plan.packs, ++row;
    }
    worker.run(problem, plan.aligned, sites);
  }

  if constexpr (Pass::kSums > 0) {
    warp_sums<Pass::kSums>(worker.sums[0], 1 << plan.team_bits);
    TANHEXP_UNROLL
    for (int k = 0; k < Pass::kSums; ++k) {
      if (member == 0 && channel < shape.channels) partials.of_sum(k)[team] = worker.sums[0][k];
    }
  }
}

template <class Pass, class Format>
void launch_planes(const Problem& problem, const Context& context) {
  using Stored = typename Format::Stored;
  using Plan = Planes<Format>;
  constexpr auto kKernel = planes_kernel<Pass, Format>;
  const Geometry& shape = problem.geometry;

  Plan plan;
  plan.phase = phase_of<Stored, Plan::kLanes>(problem);
  plan.aligned = alignment_of<Pass, Stored, Plan::kLanes>(problem, shape.width(), plan.phase);
  const int max_overhang = shape.inner % Plan::kLanes == 0 ? plan.phase : Plan::kLanes - 1;
  plan.whole = plan.aligned.inputs && plan.aligned.outputs && max_overhang == 0;
  plan.packs = ceil_div(shape.inner + max_overhang, Plan::kLanes);
  // A channel with few packs gets less than a warp.
  const int64_t channel_packs = shape.outer * plan.packs;
  plan.team_bits = 0;
  while ((1 << plan.team_bits) < kWarpSize && (Plan::kUnroll << plan.team_bits) < channel_packs)
    ++plan.team_bits;
  const int team = 1 << plan.team_bits;
  const int64_t capacity =
      int64_t{context.multiprocessors} * resident_blocks<kKernel>(kThreads) * kThreads / team;
  plan.slices =
      slices_for<Pass>(shape.channels, ceil_div(channel_packs, team), capacity, Plan::kUnroll, Plan::kSteps);
  plan.steps = Deal(channel_packs, plan.slices * team);
  plan.row_step = plan.slices * team / plan.packs;
  plan.pack_step = plan.slices * team % plan.packs;

  const auto partials =
      allocate_partials<Pass, typename Format::Real>(context, {1, shape.channels, plan.slices});
  launch(kKernel, ceil_div(shape.channels * plan.slices * team, kThreads), kThreads, context.stream, problem,
         plan, partials);
  launch_totals<Pass, Format>(problem, context, partials);
}

}  // namespace tanhexp::cuda
