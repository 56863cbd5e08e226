#include "layout.h"

#include <ATen/ops/empty_strided.h>

#include <algorithm>

#include "arguments.h"

namespace tanhexp {
namespace {

// The dimensions that have more than one element, outermost in memory first. Samples always come first.
class MemoryOrder {
 public:
  MemoryOrder(const Tensor& leader, bool has_samples) : sizes_(leader.sizes()) {
    const at::IntArrayRef strides = leader.strides();
    for (int64_t dim = 0; dim < leader.dim(); ++dim) {
      if (sizes_[dim] > 1) dims_.push_back(dim);
    }
    std::sort(dims_.begin() + has_samples, dims_.end(), [&](int64_t left, int64_t right) {
      return strides[left] != strides[right] ? strides[left] > strides[right] : left < right;
    });
  }

  size_t rank() const { return dims_.size(); }
  size_t position(int64_t dim) const { return std::find(dims_.begin(), dims_.end(), dim) - dims_.begin(); }

  int64_t elements(size_t begin, size_t end) const {
    int64_t count = 1;
    for (size_t i = begin; i < end; ++i) count *= sizes_[dims_[i]];
    return count;
  }

  // The distance between t's rows, if the rows are evenly spaced, and contiguous from position `split` on.
  std::optional<int64_t> pitch(const Tensor& t, size_t split) const {
    const at::IntArrayRef strides = t.strides();
    const int64_t pitch = split == 0 ? elements(0, rank()) : strides[dims_[split - 1]];
    int64_t expected = 1;
    for (size_t i = rank(); i-- > 0;) {
      if (i + 1 == split) expected = pitch;
      if (strides[dims_[i]] != expected) return std::nullopt;
      expected *= sizes_[dims_[i]];
    }
    return pitch;
  }

  // The position at which t's longest rows start. A tensor with no such rows gets 0, as its copy will be
  // dense.
  size_t natural_split(const Tensor& t) const {
    for (size_t split = 0; split < rank(); ++split) {
      if (pitch(t, split)) return split;
    }
    return 0;
  }

  Tensor empty_dense(const Tensor& like) const {
    at::DimVector strides(sizes_.size(), 1);
    for (size_t i = 0; i < rank(); ++i) strides[dims_[i]] = elements(i + 1, rank());
    return at::empty_strided(sizes_, strides, like.options());
  }

 private:
  at::IntArrayRef sizes_;
  at::DimVector dims_;
};

void run_on(at::Device device, const AnyPass& pass, const Problem& problem) {
#ifdef TANHEXP_WITH_CUDA
  if (device.is_cuda()) return run_on_cuda(pass, problem, device);
#endif
  run_on_cpu(pass, problem);
}

}  // namespace

DType dtype_of(const Tensor& t) {
  switch (t.scalar_type()) {
    case at::kHalf:
      return DType::kFloat16;
    case at::kBFloat16:
      return DType::kBFloat16;
    case at::kFloat:
      return DType::kFloat32;
    default:
      return DType::kFloat64;
  }
}

void run_folds(const Folds& folds, [[maybe_unused]] at::Device device) {
  if (folds.count == 0) return;
#ifdef TANHEXP_WITH_CUDA
  if (device.is_cuda()) return fold_on_cuda(folds, device);
#endif
  fold_on_cpu(folds);
}

void run_pass(const AnyPass& pass, Axes axes, at::TensorList inputs, at::TensorList outputs,
              const Totals& totals) {
  const Tensor& x = inputs.front();
  if (x.numel() == 0) return;
  const auto written = std::find_if(outputs.begin(), outputs.end(), std::mem_fn(&Tensor::defined));
  const int64_t samples = axes.per_sample ? x.size(0) : 1;
  const MemoryOrder order(written == outputs.end() ? x : *written, samples > 1);

  const int64_t channels = axes.channel_dim ? x.size(*axes.channel_dim) : 1;
  size_t split = samples > 1;  // A row never spans two samples.
  if (channels > 1) {
    split = order.position(at::maybe_wrap_dim(*axes.channel_dim, x.dim()));
  } else {
    for (const at::TensorList tensors : {inputs, outputs}) {
      for (const Tensor& t : tensors) split = std::max(split, t.defined() ? order.natural_split(t) : 0);
    }
  }
  const int64_t width = order.elements(split, order.rank());
  Problem problem{dtype_of(x), {order.elements(0, split) / samples, channels, width / channels, samples}};
  std::copy(totals.begin(), totals.end(), problem.totals);
  problem.group_size = axes.group_size;

  Tensor input_copies[kMaxInputs], output_copies[kMaxOutputs];
  for (size_t k = 0; k < inputs.size(); ++k) {
    require_storage(inputs[k]);
    const std::optional<int64_t> pitch = order.pitch(inputs[k], split);
    if (!pitch) input_copies[k] = order.empty_dense(x).copy_(inputs[k]);
    const void* data = (pitch ? inputs[k] : input_copies[k]).const_data_ptr();
    problem.inputs[k] = {const_cast<void*>(data), pitch.value_or(width)};
  }
  for (size_t k = 0; k < outputs.size(); ++k) {
    if (!outputs[k].defined()) continue;
    const std::optional<int64_t> pitch = order.pitch(outputs[k], split);
    if (!pitch) output_copies[k] = order.empty_dense(x);
    problem.outputs[k] = {(pitch ? outputs[k] : output_copies[k]).mutable_data_ptr(), pitch.value_or(width)};
  }
  run_on(x.device(), pass, problem);
  for (size_t k = 0; k < outputs.size(); ++k) {
    if (output_copies[k].defined()) outputs[k].copy_(output_copies[k]);
  }
}

}  // namespace tanhexp
