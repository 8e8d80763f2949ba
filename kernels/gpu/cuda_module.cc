#include "kernels/gpu/cuda_module.h"

#include <memory>
#include <utility>

#include "kernels/gpu/cuda_stream.h"

namespace opwire::gpu {
namespace {

class CudaModule final : public Module {
 public:
  CudaModule(const ModuleSource& source, std::string binary)
      : block_size_(source.block_size),
        binary_(std::move(binary)),
        library_(Make<decltype(library_)>("cudaLibraryLoadData", cudaLibraryLoadData,
                                          binary_.data(), nullptr, nullptr, 0U, nullptr, nullptr,
                                          0U)) {
    Check(cudaLibraryGetKernel(&kernel_, library_.get(), source.kernel_name.c_str()),
          "cudaLibraryGetKernel");
    // CUDA loads code at its first use, which should not be on a worker.
    cudaFuncAttributes attributes{};
    Check(cudaFuncGetAttributes(&attributes, kernel_), "cudaFuncGetAttributes");
  }

  void Launch(Stream& stream, uint32_t block_count,
              std::span<const std::byte> arguments) const override {
    void* parameters[] = {const_cast<std::byte*>(arguments.data())};
    Check(cudaLaunchKernel(kernel_, block_count, block_size_, parameters, 0,
                           static_cast<CudaStream&>(stream).Select()),
          "cudaLaunchKernel");
  }

 private:
  const int block_size_;
  const std::string binary_;  // which CUDA may read when another GPU first needs the code
  const Owned<cudaLibrary_t, cudaLibraryUnload> library_;
  cudaKernel_t kernel_ = nullptr;
};

}  // namespace

ModulePtr CudaModuleCompiler::Load(const ModuleSource& source, const std::string& binary) const {
  device_.Select();
  return std::make_shared<CudaModule>(source, binary);
}

}  // namespace opwire::gpu
