// Plans each pass of a training BatchNorm as the extension would, and follows every warp along its walks.
//
// The arguments are the multiprocessors, and then `outer`, `channels` and `inner` for each shape. Each line
// of the input is a kernel's resident blocks and its parameter list. Each line of the output is one launch: a
// JSON object with the fields of plans.py's Launch.

#include <cxxabi.h>

#include <iostream>
#include <map>
#include <optional>
#include <string>

#include "cuda/launch.h"

namespace tanhexp::cuda {

std::map<std::string, int> resident_by_parameters;

// A kernel's parameters tell it from every other. Up to the Partials, they demangle as they do in its symbol.
template <class Kernel>
std::string parameters_of(Kernel kernel) {
  const std::string type = abi::__cxa_demangle(typeid(kernel).name(), nullptr, nullptr, nullptr);
  const std::string parameters = type.substr(type.rfind('('));
  return parameters.substr(0, parameters.find(", tanhexp::cuda::Partials"));
}

template <auto kKernel>
int resident_blocks(int) {
  return resident_by_parameters.at(parameters_of(kKernel));
}

// What all the warps of a launch do in one of its kernel's loops. A warp takes as long as its busiest thread.
struct LoopWork {
  int64_t rounds = 0;
  double full_rounds = 0;  // A round with half of its packs counts as half.

  // walk_of() gives the walk of the current thread, if that thread has one.
  template <class WalkOf>
  void add_warp(unsigned first_thread, const WalkOf& walk_of) {
    using Walk = typename decltype(walk_of())::value_type;
    std::optional<Walk> walks[kWarpSize];
    for (int lane = 0; lane < kWarpSize; ++lane) {
      threadIdx.x = first_thread + lane;
      if (const auto walk = walk_of()) walks[lane].emplace(*walk);
    }
    for (;; ++rounds) {
      int packs = 0;
      for (auto& walk : walks) {
        if (!walk || walk->done()) continue;
        while (packs < Walk::kPacks && walk->has(packs)) ++packs;
        walk->next();
      }
      if (packs == 0) return;
      full_rounds += static_cast<double>(packs) / Walk::kPacks;
    }
  }
};

struct Work {
  LoopWork body, edges;
  int64_t additions = 0;  // Made by whole warps, as a block's threads add up their sums.
};

template <class Pass, class Format>
void add_warp(Work& work, const DividedProblem& problem, const Planes<Pass, Format>& plan,
              unsigned first_thread) {
  const auto follow = [&](LoopWork& loop, const PlanePath& path, auto start_walk) {
    if (path.part == 0) return;
    loop.add_warp(first_thread, [&] {
      const Team team = plan.team(problem, threadIdx.x >> plan.team_bits);
      return plan.has_work(problem, team) ? std::optional((plan.*start_walk)(problem, team)) : std::nullopt;
    });
  };
  follow(work.body, plan.body, &Planes<Pass, Format>::body_walk);
  follow(work.edges, plan.edges, &Planes<Pass, Format>::edge_walk);
  work.additions += plan.team_bits * Pass::kSums;
}

template <class Pass, class Format, int kLanes>
void add_warp(Work& work, const DividedProblem& problem, const Columns<Pass, Format, kLanes>& plan,
              unsigned first_thread) {
  int64_t columns_to_add = 0;
  work.body.add_warp(first_thread, [&] {
    const Seat seat = plan.seat();
    const Tile tile = seat.tile < plan.tiles_per_block ? plan.tile(problem, seat.tile) : Tile{};
    columns_to_add = std::max(columns_to_add, ceil_div(int64_t{tile.width} - seat.member, plan.tile_threads));
    return seat.column < tile.width ? std::optional(plan.walk(problem, tile, seat)) : std::nullopt;
  });
  work.additions += columns_to_add * plan.tile_rows * Pass::kSums;
}

template <class Pass, class Plan, class Real>
void print_launch(const std::string& parameters, const Pass&, const DividedProblem& problem, const Plan& plan,
                  const Partials<Real>&) {
  Work work;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    for (unsigned first = 0; first < kThreads; first += kWarpSize) add_warp(work, problem, plan, first);
  }
  const auto& [outer, channels, inner, samples] = problem.geometry;
  std::printf(R"({"parameters": "%s", "shape": [%ld, %ld, %ld], "bytes_moved": %ld, "stores": %d, )"
              R"("blocks": %u, "loading_warps": %ld, "rounds": [%ld, %ld], "full_rounds": [%f, %f], )"
              R"("additions": %ld})"
              "\n",
              parameters.c_str(), outer, channels, inner,
              problem.geometry.elements() * size_of(problem.dtype) * kOperands<Pass>, Pass::kOutputs,
              gridDim.x, gridDim.x * ceil_div(plan.loaders(), kWarpSize), work.body.rounds, work.edges.rounds,
              work.body.full_rounds, work.edges.full_rounds, work.additions);
}

// The totals kernel is not counted.
template <class Pass, class Real>
void print_launch(const std::string&, const Pass&, const DividedProblem&, const Partials<Real>&,
                  const Teams&) {}

template <class... Arguments>
void launch(void (*kernel)(Arguments...), int64_t blocks, int, void*, const Arguments&... arguments) {
  gridDim.x = blocks;
  print_launch(parameters_of(kernel), arguments...);
}

template <class Format, class... Passes>
void plan_passes(const Geometry& shape, int multiprocessors) {
  alignas(256) static char memory;  // Only its address is used.
  const Operand dense{&memory, shape.width()};
  const DividedProblem problem({Format::kDType, shape, {dense, dense, dense}, {dense, dense}});
  const Context context{nullptr, multiprocessors, [](size_t) { return &memory; }};
  (run_pass_in<Format>(Passes{}, problem, context), ...);
}

}  // namespace tanhexp::cuda

int main(int count, char** arguments) {
  using namespace tanhexp;
  using namespace tanhexp::cuda;
  int blocks;
  for (std::string parameters; std::getline(std::cin >> blocks >> std::ws, parameters);) {
    resident_by_parameters[parameters] = blocks;
  }
  for (int i = 2; i + 2 < count; i += 3) {
    const Geometry shape{std::stol(arguments[i]), std::stol(arguments[i + 1]), std::stol(arguments[i + 2])};
    plan_passes<FORMAT, Moments, Forward<Norm<false>>, Backward<Norm<false>, false>, NormDxFromGrad,
                Forward<Norm<true>>, Backward<Norm<true>, false>, NormDxFromDz>(shape,
                                                                                std::stoi(arguments[1]));
  }
}
