// The extension module.

#include "outputs.h"
#include "registry.h"

#ifdef TANHEXP_WITH_CUDA
namespace tanhexp {
std::pair<int, int> cuda_code_versions(c10::DeviceIndex device);
}
#endif

PYBIND11_MODULE(_kernels, module) {
  tanhexp::Registry registry(module);
  for (const auto register_ops : tanhexp::Registration::all()) register_ops(registry);
  module.def("mark_output", &tanhexp::mark_output);
  module.def("serial_of_output", &tanhexp::serial_of_output);
#ifdef TANHEXP_WITH_CUDA
  module.def("cuda_code", [](int device) { return tanhexp::cuda_code_versions(device); });
#endif
}
