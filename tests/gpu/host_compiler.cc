#include "tests/gpu/host_compiler.h"

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <format>
#include <fstream>
#include <random>
#include <sstream>
#include <vector>

#include "kernels/gpu/template_sources.h"
#include "tests/gpu/block_scheduler.h"

namespace opwire::test {
namespace {

namespace fs = std::filesystem;

constexpr char kEmulationHeader[] = OPWIRE_SOURCE_DIR "/tests/gpu/cuda_emulation.h";

std::string ReadFile(const fs::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return std::move(text).str();
}

struct TemporaryDirectory {
  const fs::path path = fs::temp_directory_path() /
                        std::format("opwire-{}{}", std::random_device()(), std::random_device()());

  ~TemporaryDirectory() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  fs::path Write(const fs::path& name, std::string_view bytes) const {
    fs::create_directories((path / name).parent_path());
    std::ofstream(path / name, std::ios::binary) << bytes;
    return path / name;
  }
};

class HostModule final : public gpu::Module {
 public:
  HostModule(const gpu::ModuleSource& source, const std::string& binary, bool is_reversed)
      : block_size_(source.block_size), is_reversed_(is_reversed) {
    library_ = dlopen(TemporaryDirectory().Write("kernel.so", binary).c_str(), RTLD_NOW);
    if (library_ == nullptr) Fail(absl::StatusCode::kInternal, dlerror());
    entry_ = reinterpret_cast<KernelEntry*>(dlsym(library_, source.kernel_name.c_str()));
  }
  ~HostModule() override { dlclose(library_); }

  void Launch(Stream& /*stream*/, uint32_t block_count,
              std::span<const std::byte> arguments) const override {
    // On the heap, where the sanitizer knows their bounds.
    const std::vector<std::byte> copy(std::from_range, arguments);
    RunKernel(entry_, copy.data(), block_count, block_size_, is_reversed_);
  }

 private:
  const int block_size_;
  const bool is_reversed_;
  void* library_;
  KernelEntry* entry_;
};

}  // namespace

HostCompiler::HostCompiler() : sanitizes_(std::getenv("OPWIRE_TEST_GPU_SANITIZE") != nullptr) {
  // A GPU faults on a misaligned vector, and so does this.
  command_ = std::format(
      "env -u LD_PRELOAD '{}' -std=c++20 -O1 -w -pipe -shared -fPIC -fvisibility=hidden -nostdinc "
      "-nostdlib -fno-exceptions -fno-strict-aliasing -ffp-contract=off -D__CUDACC_RTC__ "
      "-fsanitize=alignment{} -fsanitize-trap=alignment -include '{}'",
      OPWIRE_HOST_COMPILER,
      sanitizes_ ? ",address --param asan-stack=0 --param asan-globals=0" : "", kEmulationHeader);
  identity_ = command_ + ReadFile(kEmulationHeader);
  for (const gpu::TemplateSource& header : gpu::GetTemplateSources()) identity_ += header.text;
  identity_ = gpu::ComputeDigest(identity_);
}

std::string HostCompiler::Compile(const gpu::ModuleSource& source) const {
  const TemporaryDirectory directory;
  for (const auto& [name, text] : gpu::GetTemplateSources()) directory.Write(name, text);
  directory.Write("kernel.cc", source.text);
  const std::string command = std::format("cd '{}' && {} -I. kernel.cc -o kernel.so 2>log",
                                          directory.path.string(), command_);
  // NOLINTNEXTLINE(bugprone-command-processor): it holds only paths of the build.
  if (std::system(command.c_str()) != 0) {
    Fail(absl::StatusCode::kInternal, ReadFile(directory.path / "log").substr(0, 3000),
         source.text);
  }
  return ReadFile(directory.path / "kernel.so");
}

gpu::ModulePtr HostCompiler::Load(const gpu::ModuleSource& source,
                                  const std::string& binary) const {
  if (const char* directory = std::getenv("OPWIRE_TEST_GPU_SOURCES")) {
    fs::create_directories(directory);
    std::ofstream(fs::path(directory) / source.GetFileName()) << source.text;
  }
  return std::make_shared<HostModule>(source, binary, /*is_reversed=*/sanitizes_);
}

}  // namespace opwire::test
