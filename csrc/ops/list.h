// Every pass of every op. The traversals are compiled for each pass.
#pragma once

#include <algorithm>
#include <variant>

#include "ops/activation.h"
#include "ops/gate.h"
#include "ops/norm.h"

namespace tanhexp {

using AllPasses = Joined<ActivationPasses, GatePasses, NormPasses>;

template <class List>
struct AnyOf;

template <class... Passes>
struct AnyOf<PassList<Passes...>> {
  static_assert(((Passes::kInputs <= kMaxInputs) && ...), "raise kMaxInputs in geometry.h");
  static_assert(((Passes::kOutputs <= kMaxOutputs) && ...), "raise kMaxOutputs in geometry.h");
  static_assert(((Passes::kSums <= kMaxSums) && ...), "raise kMaxSums in geometry.h");

  using Variant = std::variant<Passes...>;
  static constexpr int kMaxSources = std::max<int>({Passes::kSources...});
  static constexpr int kMaxValues = std::max({Passes::kValues...});
};

using AnyPass = AnyOf<AllPasses>::Variant;
constexpr int kMaxSources = AnyOf<AllPasses>::kMaxSources;
constexpr int kMaxValues = AnyOf<AllPasses>::kMaxValues;

}  // namespace tanhexp
