// Tells `recompute_activations()` whether a tensor still holds what one of our ops wrote.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/autograd/python_variable.h>

#include <atomic>

namespace tanhexp {

// The state of an output as its op returned it. The mark is the tensor's backend metadata, because torch
// clones that metadata for `data` and `detach()`. Those lead to the writes that no version counter sees.
class OutputMark : public c10::BackendMeta {
 public:
  explicit OutputMark(const at::Tensor& output)
      : storage_(output.storage().getWeakStorageImpl()),
        version_(output._version()),
        dtype_(output.scalar_type()),
        stream_(current_stream(output)) {}

  c10::intrusive_ptr<c10::BackendMeta> clone(const c10::intrusive_ptr<c10::BackendMeta>&) const override {
    has_untracked_alias_ = true;
    return {};
  }

  // NumPy makes a storage unresizable when it takes the memory. The stream counts, since nothing would make
  // a reader on another stream wait for a shared recomputation.
  bool describes(const at::Tensor& t) const {
    return !has_untracked_alias_ && t.has_storage() &&
           t.storage().unsafeGetStorageImpl() == storage_._unsafe_get_target() && t.storage().resizable() &&
           t._version() == version_ && t.scalar_type() == dtype_ && !t.is_neg() &&
           current_stream(t) == stream_;
  }

  const int64_t serial = ++marks_made_;

 private:
  static c10::Stream current_stream(const at::Tensor& t) {
    return c10::impl::getDeviceGuardImpl(t.device().type())->getStream(t.device());
  }

  static inline std::atomic<int64_t> marks_made_ = 0;
  c10::weak_intrusive_ptr<c10::StorageImpl> storage_;
  int64_t version_;
  at::ScalarType dtype_;
  c10::Stream stream_;
  mutable std::atomic<bool> has_untracked_alias_ = false;
};

inline c10::TensorImpl* base_impl_of(const at::Tensor& t) {
  return t.is_view() ? t._base().unsafeGetTensorImpl() : t.unsafeGetTensorImpl();
}

// Returns the new mark's serial number, which is positive.
inline int64_t mark_output(pybind11::handle tensor) {
  const at::Tensor& output = THPVariable_Unpack(tensor.ptr());
  const auto mark = c10::make_intrusive<OutputMark>(output);
  output.unsafeGetTensorImpl()->set_backend_meta(mark);
  base_impl_of(output)->set_backend_meta(mark);
  return mark->serial;
}

// The serial number of the unchanged output that `tensor` is, or is a view of. Otherwise 0.
inline int64_t serial_of_output(pybind11::handle tensor) {
  const at::Tensor& t = THPVariable_Unpack(tensor.ptr());
  const auto* mark = dynamic_cast<const OutputMark*>(base_impl_of(t)->get_backend_meta());
  return mark && mark->describes(t) ? mark->serial : 0;
}

}  // namespace tanhexp
