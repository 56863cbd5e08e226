// Gives each pass its arguments, and describes it to the oracle. A pass with no overload here does not
// compile.
#pragma once

#include <vector>

#include "ops/list.h"
#include "oracle.h"

namespace tanhexp {

using oracle::Description;

// All the per-channel arguments that any pass takes.
struct PassArguments {
  Coefficients coefficients;
  Normalisation norm;
  ThroughStatistics through;
  bool dz_is_scaled;
  Moments moments;
};

template <class Unknown>
void set_up_fusion(Unknown&, const PassArguments&, Description&) = delete;

inline void set_up_fusion(Plain&, const PassArguments&, Description&) {}

inline void set_up_fusion(Bias& fused, const PassArguments& given, Description& description) {
  fused.bias = given.norm.bias;
  description.bias = true;
}

template <int kOrder>
void set_up_fusion(Gate<kOrder>&, const PassArguments&, Description& description) {
  description.gate = true;
  description.order = kOrder;
}

template <bool kResidual, bool kWritesDx>
void set_up_fusion(Norm<kResidual, kWritesDx>& fused, const PassArguments& given, Description& description) {
  fused.norm = given.norm;
  description.norm = true;
  description.residual = kResidual;
  description.writes_dx = kWritesDx;
}

template <class Fused>
Description set_up_formula(WithFormula<Fused>& pass, const PassArguments& given, Description description) {
  pass.coefficients = given.coefficients;
  set_up_fusion(pass.fused, given, description);
  return description;
}

template <class Unknown>
Description set_up(Unknown&, const PassArguments&) = delete;

template <class Fused>
Description set_up(Forward<Fused>& pass, const PassArguments& given) {
  return set_up_formula(pass, given, {Description::kForward});
}

inline Description set_up(ForwardAndCopy& pass, const PassArguments& given) {
  return set_up_formula(pass, given, {.kind = Description::kForward, .copies_x = true});
}

template <class Fused, bool kLearns>
Description set_up(Backward<Fused, kLearns>& pass, const PassArguments& given) {
  return set_up_formula(pass, given, {.kind = Description::kBackward, .learns = kLearns});
}

inline Description set_up(NormDxFromGrad& pass, const PassArguments& given) {
  pass.through = given.through;
  return set_up_formula(pass, given, {Description::kDxFromGrad});
}

inline Description set_up(NormDxFromDz& pass, const PassArguments& given) {
  pass = {given.norm, given.through, given.dz_is_scaled};
  return {Description::kDxFromDz};
}

inline Description set_up(Moments& pass, const PassArguments& given) {
  pass = given.moments;
  return {Description::kMoments};
}

struct Case {
  const char* name;
  Description description;
  AnyPass pass;
  int outputs, sums;
};

template <class Pass>
Case case_of(const PassArguments& given) {
  Pass pass{};
  const Description description = set_up(pass, given);
  return {__PRETTY_FUNCTION__, description, pass, Pass::kOutputs, Pass::kSums};
}

template <class... Passes>
std::vector<Case> cases_of(PassList<Passes...>, const PassArguments& given) {
  return {case_of<Passes>(given)...};
}

}  // namespace tanhexp
