// Gives the kernels torch's device, current stream and caching allocator.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

#include <utility>

#include "cuda/context.h"

namespace tanhexp {
namespace {

template <class... Work>
void run_on(c10::Device device, const Work&... work) {
  const c10::cuda::CUDAGuard guard(device);
  int multiprocessors = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device.index()));
  // The allocator reuses this memory only for later work on the same stream.
  c10::DataPtr scratch;
  const auto allocate = [&scratch](size_t bytes) {
    scratch = c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
    return scratch.get();
  };
  cuda::run(work..., {c10::cuda::getCurrentCUDAStream(device.index()).stream(), multiprocessors, allocate});
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace

void run_on_cuda(const AnyPass& pass, const Problem& problem, c10::Device device) {
  run_on(device, pass, problem);
}

void fold_on_cuda(const Folds& folds, c10::Device device) { run_on(device, folds); }

// The architectures, such as 90, of the machine code that the device runs and of the PTX behind that code.
std::pair<int, int> cuda_code_versions(c10::DeviceIndex device) {
  const c10::cuda::CUDAGuard guard(device);
  cudaFuncAttributes attributes;
  C10_CUDA_CHECK(cudaFuncGetAttributes(&attributes, cuda::any_kernel()));
  return {attributes.binaryVersion, attributes.ptxVersion};
}

}  // namespace tanhexp
