// Chooses the kernel for a problem.
#pragma once

#include "cuda/columns.h"
#include "cuda/flat.h"
#include "cuda/planes.h"

namespace tanhexp::cuda {

// In a plane this long the edges hardly count, so planes is best however many rows there are.
constexpr int64_t kLongPlane = 1024;
// With too few rows for columns and no sums, planes is best from kMediumPlane on. With one row, as in
// GroupNorm, a thread of columns would have only one pack to take, so planes is best from kShortPlane on.
constexpr int64_t kMediumPlane = 128, kShortPlane = 32;
// With no channels, one block adds up the partial sums of every column. To keep those partial sums few, a
// pass with sums takes columns only with at least kRowsWorthOneTotal rows, none longer than
// kLongestMisalignedRow.
constexpr int64_t kRowsWorthOneTotal = 256;
constexpr int64_t kLongestMisalignedRow = 1 << 16;

template <class Pass, class Format>
bool suits_planes(const Geometry& shape) {
  if (shape.channels == 1 || shape.inner >= kLongPlane) return true;
  if (shape.outer >= kRowsWorthColumns<Pass, Format>) return false;
  // Columns would leave too many partial sums, unless each column is a channel and needs none.
  if (Pass::kSums > 0) return shape.inner > 1;
  return shape.inner >= (shape.outer == 1 ? kShortPlane : kMediumPlane);
}

// Tensors with no alignment in common, such as the halves of a packed gate of odd width, move as single
// elements. Given enough rows, columns moves single elements in fewer instructions than planes.
template <class Pass, class Format>
bool has_many_misaligned_rows(const Problem& problem) {
  const Geometry& shape = problem.geometry;
  const int64_t fewest_rows =
      Pass::kSums > 0 && shape.channels == 1 ? kRowsWorthOneTotal : kRowsWorthColumns<Pass, Format>;
  return shape.outer >= fewest_rows && (Pass::kSums == 0 || shape.inner <= kLongestMisalignedRow) &&
         !aligned_alike<Pass, typename Format::Stored>(problem, Format::kWidestPack);
}

template <class Format, class Pass>
void run_pass_in(const Pass& pass, const DividedProblem& problem, const Context& context) {
  const Geometry& shape = problem.geometry;
  // Any further value belongs to a bias or a norm, which have channels.
  if constexpr (Pass::kSums == 0 && Pass::kValues == WithFormula<Plain>::kValues) {
    if (shape.elements() == shape.inner) return launch_flat<Pass, Format>(pass, problem, context);
  }
  if (suits_planes<Pass, Format>(shape) && !has_many_misaligned_rows<Pass, Format>(problem)) {
    launch_planes<Pass, Format>(pass, problem, context);
  } else {
    launch_columns<Pass, Format>(pass, problem, context);
  }
}

template <class Format>
void run_in(const AnyPass& any_pass, const Problem& problem, const Context& context) {
  const DividedProblem divided(problem);
  std::visit([&](const auto& pass) { run_pass_in<Format>(pass, divided, context); }, any_pass);
}

}  // namespace tanhexp::cuda
