// Gives the kernels torch's device, current stream and caching allocator.

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>

#include "cuda/context.h"

namespace tanhexp {

void run_on_cuda(const AnyPass& pass, const Problem& problem, c10::Device device) {
  const c10::cuda::CUDAGuard guard(device);
  int multiprocessors = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, device.index()));
  // The allocator reuses this only for later work on the same stream.
  c10::DataPtr scratch;
  const auto allocate = [&scratch](size_t bytes) {
    scratch = c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
    return scratch.get();
  };
  cuda::run(pass, problem, {c10::cuda::getCurrentCUDAStream(device.index()).stream(), multiprocessors, allocate});
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

}  // namespace tanhexp
