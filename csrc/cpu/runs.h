// Between one number per channel and a run of slots per channel. With a small batch that is as much work
// as the pass itself, so each run is handled in whole vectors, which may reach one vector past the last run.
#pragma once

#include <ATen/cpu/vec/functional.h>

#include <algorithm>
#include <numeric>

namespace tanhexp::cpu {

// Each run's excess is overwritten by the next.
template <class Real>
void spread_into_runs(const Real* values, int64_t channels, int64_t length, Real* slots) {
  using Vector = at::vec::Vectorized<Real>;
  for (int64_t c = 0; c < channels; ++c, slots += length) {
    const Vector value(values[c]);
    value.store(slots);
    if (length <= Vector::size()) continue;
    // The other stores are aligned, because a store across two cache lines takes several times as long.
    const int64_t lane = reinterpret_cast<uintptr_t>(slots) / sizeof(Real) % Vector::size();
    for (int64_t i = Vector::size() - lane; i < length; i += Vector::size()) value.store(slots + i);
  }
}

// Fills `total` slots with copies of the first `length`.
template <class Real>
void repeat_start(Real* slots, int64_t length, int64_t total) {
  for (int64_t done = length; done < total; done *= 2)
    std::copy_n(slots, std::min(done, total - done), slots + done);
}

inline float sum_of_lanes(const at::vec::Vectorized<float>& vector) {
  return at::vec::vec_reduce_all<float>(std::plus<>(), vector);
}

// For double, vec_reduce_all goes through memory once for each lane.
inline double sum_of_lanes(const at::vec::Vectorized<double>& vector) {
  double lanes[at::vec::Vectorized<double>::size()];
  vector.store(lanes);
  return std::accumulate(std::begin(lanes), std::end(lanes), 0.0);
}

template <class Real>
void add_up_runs(const Real* slots, int64_t channels, int64_t length, double* totals) {
  using Vector = at::vec::Vectorized<Real>;
  if (length == 1) {
    for (int64_t c = 0; c < channels; ++c) totals[c] += slots[c];
    return;
  }
  const int64_t whole = length - length % Vector::size();
  const Vector in_tail = Vector::arange(Real(0), Real(1)) < Vector(static_cast<Real>(length - whole));
  for (int64_t c = 0; c < channels; ++c, slots += length) {
    Vector sum = Vector::loadu(slots + whole) & in_tail;
    for (int64_t i = 0; i < whole; i += Vector::size()) sum = sum + Vector::loadu(slots + i);
    totals[c] += sum_of_lanes(sum);
  }
}

}  // namespace tanhexp::cpu
