// The extension module.

#include "registry.h"

#ifdef TANHEXP_WITH_CUDA
namespace tanhexp {
std::pair<int, int> cuda_code_versions(c10::DeviceIndex device);
}
#endif

PYBIND11_MODULE(_kernels, module) {
  tanhexp::Registry registry(module);
  for (const auto register_ops : tanhexp::Registration::all()) register_ops(registry);
#ifdef TANHEXP_WITH_CUDA
  module.def("cuda_code", [](int device) { return tanhexp::cuda_code_versions(device); });
#endif
}
