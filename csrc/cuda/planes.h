// The kernel for long runs of one channel, called planes: a team of threads, usually a warp, takes one slice
// of a channel, so that a thread needs only one set of values and sums.
//
// Every plane has a body of the same number of aligned packs. The elements before and after it are its edges.
#pragma once

#include <numeric>

#include "cuda/plan.h"
#include "cuda/totals.h"

namespace tanhexp::cuda {

template <class Pass, class Format>
struct Planes {
  static constexpr int kLanes = Format::kWidestPack;
  static constexpr int kPacksPerRound = 4, kElementsPerRound = kLanes > 1 ? kMostPacksPerRound : 4;
  // That a thread takes. It bounds the roundings in its sums, or keeps the grid large.
  static constexpr int kMostRounds = Pass::kSums > 0 ? kMaxTerms : 4;
  // As many as leave enough registers not to spill.
  static constexpr int kResidentBlocks = Pass::kInputs > 1 || sizeof(typename Format::Real) == 8 ? 2 : 3;

  int team_bits;
  int64_t slices;  // Of each channel.
  PlanePath body, edges;
};

// Starts a walk through packs of `lanes` at a channel's round `first`, `lead` elements ahead.
template <class Pass, class Stored, int kPacks>
TANHEXP_INLINE PlaneWalk<kPacks> start_walk(const Problem& problem, const PlanePath& path, Channel channel,
                                            int64_t first, int lanes, int lead) {
  const Geometry& shape = problem.geometry;
  const auto [row, position] = divide(first, path.part);
  const int64_t column = channel.index * shape.inner + position * lanes + lead;
  return {path, addresses<Pass, Stored>(problem, channel.sample * shape.outer + row, column), position,
          path.rounds.count_for(first)};
}

template <class Pass, class Format>
__global__ void __launch_bounds__(kThreads, Planes<Pass, Format>::kResidentBlocks)
    planes_kernel(Pass pass, Problem problem, Planes<Pass, Format> plan,
                  Partials<typename Format::Real> partials) {
  using Stored = typename Format::Stored;
  using Plan = Planes<Pass, Format>;
  constexpr int kLanes = Plan::kLanes, kPacks = Plan::kPacksPerRound, kPackBytes = kLanes * sizeof(Stored);
  const int member = threadIdx.x & ((1 << plan.team_bits) - 1);
  const int64_t team =
      (in_walking_order<Pass>(blockIdx.x, gridDim.x) * kThreads + threadIdx.x) >> plan.team_bits;
  const auto [nth, slice] = divide(team, plan.slices);
  const Channel channel = nth_channel(nth, problem.geometry);
  const int64_t first = (slice << plan.team_bits) + member;
  // The last block may have spare teams, which still join their warp's shuffles.
  const bool has_work = channel.sample < problem.geometry.samples;

  Worker<Pass, Format, 1> worker;
  if (has_work) {
    pass.template load_channel<Format>(problem, channel, worker.values[0]);
    if constexpr (kLanes > 1) {
      if (plan.body.part > 0) {
        const BodyWalk<kPacks, kPackBytes> walk{
            start_walk<Pass, Stored, kPacks>(problem, plan.body, channel, first, kLanes, kLanes - 1)};
        worker.template run<kLanes>(problem, walk);
      }
    }
    if (plan.edges.part > 0) {
      const EdgeWalk<Plan::kElementsPerRound, Stored, kLanes> walk{
          start_walk<Pass, Stored, Plan::kElementsPerRound>(problem, plan.edges, channel, first, 1, 0),
          static_cast<uintptr_t>(plan.body.packs * kPackBytes)};
      worker.template run<1>(problem, walk);
    }
  }

  if constexpr (Pass::kSums > 0) {
    warp_sums<Pass::kSums>(worker.sums[0], 1 << plan.team_bits);
    if (has_work && member == 0) store_sums<Format>(pass, problem, partials, team, worker.sums[0]);
  }
}

// The aligned packs that every plane holds, wherever in a pack it starts.
template <class Pass, class Stored>
int64_t aligned_packs(const Problem& problem, int lanes) {
  if (lanes == 1 || !aligned_alike<Pass, Stored>(problem, lanes)) return 0;
  const Geometry& shape = problem.geometry;
  const Operand& x = problem.inputs[0];
  int64_t spacing = lanes;  // Of the lanes in which planes start.
  if (shape.channels > 1) spacing = std::gcd(spacing, shape.inner);
  if (shape.samples * shape.outer > 1) spacing = std::gcd(spacing, x.pitch);
  const int64_t most_before_body = (lanes - first_lane<Stored>(x, lanes)) % spacing + lanes - spacing;
  return std::max<int64_t>(0, shape.inner - most_before_body) / lanes;
}

template <class Pass, class Stored>
PlanePath plane_path(const Problem& problem, int64_t packs, int64_t part, int lanes, int64_t threads) {
  if (packs == 0) return {};
  const int64_t rows = threads / part, advance = threads % part;
  return {packs,
          part,
          packs % part,
          static_cast<int>(packs / part),
          EvenSplit(problem.geometry.outer * part, threads),
          advance,
          distances<Pass, Stored>(problem, rows, advance * lanes),
          distances<Pass, Stored>(problem, 1, -part * lanes)};
}

// A team this wide still moves a memory sector's 32 bytes at a time.
constexpr int kNarrowTeam = 2;
// A thread with fewer rounds spends most of its instructions on finding them and its channel's values.
constexpr int kRoundsWorthSetUp = 2;

// A team grows, up to a warp, until each thread has one round. If it already fills the GPU, it stops
// while each thread has enough to do.
inline int team_bits_for(int64_t channels, int64_t rounds, int64_t thread_capacity) {
  int bits = 0;
  for (int team = 1; team < kWarpSize && team < rounds; team *= 2, ++bits) {
    const bool fills_gpu = channels * team >= thread_capacity;
    if (fills_gpu && team >= kNarrowTeam && rounds < 2 * team * kRoundsWorthSetUp) break;
  }
  return bits;
}

template <class Pass, class Format>
void launch_planes(const Pass& pass, const Problem& problem, const Context& context) {
  using Stored = typename Format::Stored;
  using Plan = Planes<Pass, Format>;
  constexpr auto kKernel = planes_kernel<Pass, Format>;
  const Geometry& shape = problem.geometry;
  const int64_t body = aligned_packs<Pass, Stored>(problem, Plan::kLanes),
                edges = shape.inner - body * Plan::kLanes;
  const int64_t body_part = ceil_div(body, Plan::kPacksPerRound);
  const int64_t edges_part = ceil_div(edges, Plan::kElementsPerRound);
  const int64_t channels = shape.samples * shape.channels, rounds = shape.outer * (body_part + edges_part);
  const int64_t thread_capacity = block_capacity<kKernel>(context) * kThreads;

  Plan plan;
  plan.team_bits = team_bits_for(channels, shape.outer * std::max(body_part, edges_part), thread_capacity);
  const int team = 1 << plan.team_bits;
  // Only whole warps share a channel: a narrow team's partial sums would be too many for its few elements.
  plan.slices = team < kWarpSize ? 1
                                 : slices_for(channels, ceil_div(rounds, team), thread_capacity / team,
                                              {1, kRoundsWorthSetUp, Plan::kMostRounds});
  const int64_t threads = plan.slices * team;
  plan.body = plane_path<Pass, Stored>(problem, body, body_part, Plan::kLanes, threads);
  plan.edges = plane_path<Pass, Stored>(problem, edges, edges_part, 1, threads);

  const auto partials = allocate_partials<Pass, typename Format::Real>(
      context, {1, shape.channels, plan.slices, shape.samples});
  launch(kKernel, ceil_div(channels * threads, kThreads), kThreads, context.stream, pass, problem, plan,
         partials);
  launch_totals<Format>(pass, problem, context, partials);
}

}  // namespace tanhexp::cuda
