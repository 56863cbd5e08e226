// Takes a backward pass's sums to where they are needed, with none of torch's kernels.
#pragma once

#include "channels.h"

namespace tanhexp {

// Say what each sum is for, run the pass into totals(), and then call fold(). Until then, the results hold
// nothing.
class Sums {
 public:
  explicit Sums(const Channels& channels) : channels_(channels) {}

  // Sum k is the gradient of `parameter`, in the parameter's own shape and dtype. Undefined if unwanted.
  Tensor gradient(int k, const OptionalTensor& parameter, bool wanted) {
    if (!wanted || !present(parameter)) return {};
    Tensor gradient = channels_.allocate(parameter->sizes(), parameter->scalar_type());
    const int64_t samples = channels_.samples(), channels = channels_.count();
    const Geometry over_samples{samples, channels, 1}, over_channels{1, 1, channels};
    if (gradient.numel() == channels && samples != 1) {
      add(first_, wide(k), over_samples, gradient);
    } else if (gradient.numel() == channels) {
      // A gradient in the arithmetic type can also serve a later pass, which saves an allocation.
      if (gradient.scalar_type() == channels_.arithmetic_type() && !wide_[k].defined()) {
        keep(k, gradient);
      } else {
        totals_[k].rounded = output_to(gradient);
      }
    } else if (samples == 1) {
      add(first_, wide(k), over_channels, gradient);
    } else {
      // In one step, a single block of threads would have to read every sample's totals.
      const Tensor of_channels = scratch(channels);
      add(first_, wide(k), over_samples, of_channels);
      add(second_, of_channels, over_channels, gradient);
    }
    return gradient;
  }

  // Sum k of each channel, for a later pass to read.
  ChannelValue of_channels(int k) { return value_of(wide(k)); }

  // Sum k times the channel's weight, added up over each group of each sample, for a later pass to read.
  ChannelValue of_groups(int k, const ChannelValue& weight) {
    const int64_t samples = channels_.samples(), size = channels_.axes().group_size;
    const int64_t groups = channels_.count() / size;
    const Tensor result = scratch(samples * groups);
    add(first_, wide(k), {1, groups, size, samples}, result, weight);
    return value_of(result);
  }

  const Totals& totals() const { return totals_; }

  void fold() const {
    if (channels_.x().numel() == 0) return;
    run_folds(first_, channels_.x().device());
    run_folds(second_, channels_.x().device());
  }

 private:
  static ChannelValue value_of(const Tensor& dense) {
    return ChannelValue::in_memory(dense.const_data_ptr(), 1, dtype_of(dense));
  }

  static void add(Folds& folds, const Tensor& terms, const Geometry& shape, const Tensor& result,
                  const ChannelValue& weight = ChannelValue::constant(1)) {
    TORCH_INTERNAL_ASSERT(folds.count < Folds::kMost);
    folds.dtype = dtype_of(terms);
    folds.of[folds.count++] = {terms.const_data_ptr(), shape, weight, output_to(result)};
  }

  void keep(int k, const Tensor& totals) { totals_[k].wide = (wide_[k] = totals).mutable_data_ptr(); }

  // The totals of sum k in the arithmetic type.
  const Tensor& wide(int k) {
    if (!wide_[k].defined()) keep(k, channels_.allocate_totals());
    return wide_[k];
  }

  Tensor scratch(int64_t size) {
    return scratch_.emplace_back(channels_.allocate(size, channels_.arithmetic_type()));
  }

  const Channels& channels_;
  Totals totals_{};
  Tensor wide_[kMaxSums];
  c10::SmallVector<Tensor, kMaxSums> scratch_;
  Folds first_{}, second_{};  // The second folds read the results of the first.
};

}  // namespace tanhexp
