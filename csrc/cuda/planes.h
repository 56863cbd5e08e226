// The kernel for long runs of one channel, called planes: a team of threads, usually a warp, takes one slice
// of a channel, so that a thread needs only one set of values and sums.
//
// Every plane has a body of the same number of aligned packs. The elements before and after the body are the
// plane's edges.
#pragma once

#include <numeric>

#include "cuda/plan.h"
#include "cuda/totals.h"

namespace tanhexp::cuda {

// Starts a walk through packs of `lanes` at a channel's round `first`, `lead` elements ahead.
template <class Pass, class Stored, int kPacks>
TANHEXP_INLINE PlaneWalk<kPacks> start_walk(const Problem& problem, const PlanePath& path, Channel channel,
                                            int64_t first, int lanes, int lead) {
  const Geometry& shape = problem.geometry;
  const auto [row, position] = path.by_part.divide(first);
  const int64_t column = channel.index * shape.inner + position * lanes + lead;
  return {path, addresses<Pass, Stored>(problem, channel.sample * shape.outer + row, column), position,
          path.rounds.count_for(first)};
}

struct Team {
  Channel channel;
  int64_t slice;
};

template <class Pass, class Format>
struct Planes {
  using Stored = typename Format::Stored;
  static constexpr int kLanes = Format::kWidestPack, kPackBytes = kLanes * sizeof(Stored);
  static constexpr int kPacksPerRound = 4, kElementsPerRound = kLanes > 1 ? kMostPacksPerRound : 4;
  // The most rounds for one thread. With sums, the limit bounds their rounding error; without, it keeps the
  // grid large.
  static constexpr int kMostRounds = Pass::kSums > 0 ? kMaxTerms : 4;
  // As many blocks as leave enough registers not to spill.
  static constexpr int kResidentBlocks = Pass::kInputs > 1 || sizeof(typename Format::Real) == 8 ? 2 : 3;

  int team_bits;
  Divisor by_slices;  // The slices of each channel.
  PlanePath body, edges;

  // The threads of a block that work out a team's place and values, one for each team.
  TANHEXP_INLINE unsigned loaders() const { return kThreads >> team_bits; }

  TANHEXP_INLINE int64_t index_in_grid(unsigned team_in_block) const {
    return in_walking_order<Pass>(blockIdx.x, gridDim.x) * loaders() + team_in_block;
  }

  TANHEXP_INLINE Team team(const DividedProblem& problem, unsigned team_in_block) const {
    const auto [position, slice] = by_slices.divide(index_in_grid(team_in_block));
    return {problem.channel_at(position), slice};
  }

  // The last block may have spare teams.
  static TANHEXP_INLINE bool has_work(const Problem& problem, const Team& team) {
    return team.channel.sample < problem.geometry.samples;
  }

  TANHEXP_INLINE unsigned member() const { return threadIdx.x & ((1u << team_bits) - 1); }
  TANHEXP_INLINE int64_t first_round(const Team& team) const { return (team.slice << team_bits) + member(); }

  TANHEXP_INLINE BodyWalk<kPacksPerRound, kPackBytes> body_walk(const Problem& problem,
                                                                const Team& team) const {
    return {start_walk<Pass, Stored, kPacksPerRound>(problem, body, team.channel, first_round(team), kLanes,
                                                     kLanes - 1)};
  }

  TANHEXP_INLINE EdgeWalk<kElementsPerRound, Stored, kLanes> edge_walk(const Problem& problem,
                                                                       const Team& team) const {
    return {
        start_walk<Pass, Stored, kElementsPerRound>(problem, edges, team.channel, first_round(team), 1, 0),
        static_cast<uintptr_t>(body.packs * kPackBytes)};
  }
};

template <class Pass, class Format>
__global__ void __launch_bounds__(kThreads, Planes<Pass, Format>::kResidentBlocks)
    planes_kernel(Pass pass, DividedProblem problem, Planes<Pass, Format> plan,
                  Partials<typename Format::Real> partials) {
  constexpr int kLanes = Planes<Pass, Format>::kLanes;
  __shared__ SharedValues<Pass, Format> shared_values;
  __shared__ Team teams[kThreads];
  if (threadIdx.x < plan.loaders()) {
    const Team team = teams[threadIdx.x] = plan.team(problem, threadIdx.x);
    if (plan.has_work(problem, team)) shared_values.load(pass, problem, team.channel);
  }
  __syncthreads();

  const unsigned team_in_block = threadIdx.x >> plan.team_bits;
  const Team team = teams[team_in_block];
  const bool has_work = plan.has_work(problem, team);
  Worker<Pass, Format, 1> worker;
  if (has_work) {
    shared_values.fetch(team_in_block, worker.values[0]);
    if constexpr (kLanes > 1) {
      if (plan.body.part > 0) worker.template run<kLanes>(problem, plan.body_walk(problem, team));
    }
    if (plan.edges.part > 0) worker.template run<1>(problem, plan.edge_walk(problem, team));
  }

  if constexpr (Pass::kSums > 0) {
    // Spare teams still join their warp's shuffles.
    warp_sums<Pass::kSums>(worker.sums[0], 1 << plan.team_bits);
    if (has_work && plan.member() == 0) {
      store_sums<Format>(pass, problem, partials, plan.index_in_grid(team_in_block), worker.sums[0]);
    }
  }
}

// The aligned packs that every plane holds, wherever in a pack the plane starts.
template <class Pass, class Stored>
int64_t aligned_packs(const Problem& problem, int lanes) {
  if (lanes == 1 || !aligned_alike<Pass, Stored>(problem, lanes)) return 0;
  const Geometry& shape = problem.geometry;
  const Operand& x = problem.inputs[0];
  int64_t spacing = lanes;  // The distance between the lanes in which planes start.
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
          Divisor(part),
          static_cast<int>(packs / part),
          EvenSplit(problem.geometry.outer * part, threads),
          advance,
          distances<Pass, Stored>(problem, rows, advance * lanes),
          distances<Pass, Stored>(problem, 1, -part * lanes)};
}

// A team this wide still moves a memory sector's 32 bytes at a time.
constexpr int kNarrowTeam = 2;
// A thread with fewer rounds spends most of its instructions on finding its first round.
constexpr int kRoundsWorthSetUp = 2;

// A team grows, up to a warp, until each thread has one round. Once the teams fill the GPU, growth stops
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
void launch_planes(const Pass& pass, const DividedProblem& problem, const Context& context) {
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
  const int64_t slices = team < kWarpSize
                             ? 1
                             : slices_for(channels, ceil_div(rounds, team), thread_capacity / team,
                                          {1, kRoundsWorthSetUp, Plan::kMostRounds});
  const int64_t threads = slices * team;
  plan.by_slices = Divisor(slices);
  plan.body = plane_path<Pass, Stored>(problem, body, body_part, Plan::kLanes, threads);
  plan.edges = plane_path<Pass, Stored>(problem, edges, edges_part, 1, threads);

  const auto partials =
      allocate_partials<Pass, typename Format::Real>(context, {1, shape.channels, slices, shape.samples});
  launch(kKernel, ceil_div(channels * threads, kThreads), kThreads, context.stream, pass, problem, plan,
         partials);
  launch_totals<Format>(pass, problem, context, partials);
}

}  // namespace tanhexp::cuda
