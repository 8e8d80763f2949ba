#include "kernels/gpu/nvrtc_compiler.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <filesystem>
#include <format>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_join.h"
#include "kernels/core/error.h"
#include "kernels/gpu/disk_cache.h"
#include "kernels/gpu/template_sources.h"

namespace opwire::gpu {
namespace {

// Without contraction, fusing two formulas changes no bit. ModuleCache does the caching.
constexpr const char* kOptions[] = {"--std=c++20", "--device-as-default-execution-space",
                                    "--fmad=false", "--no-cache", "--ptxas-options=--verbose"};

void Check(nvrtcResult status, const char* call, const std::string& log = "") {
  if (status == NVRTC_SUCCESS) return;
  Fail(status == NVRTC_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                           : absl::StatusCode::kInternal,
       call, " failed: ", nvrtcGetErrorString(status), log.empty() ? "" : ": ", log);
}

// NVRTC opens its companion library by name alone, which fails if only this library's RUNPATH
// leads to their directory. One that is already loaded is found.
void LoadBuiltins(int major, int minor) {
  Dl_info nvrtc{};
  if (dladdr(reinterpret_cast<void*>(&nvrtcVersion), &nvrtc) == 0) return;
  const auto path = std::filesystem::path(nvrtc.dli_fname)
                        .replace_filename(std::format("libnvrtc-builtins.so.{}.{}", major, minor));
  dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
}

}  // namespace

NvrtcCompiler::NvrtcCompiler(int architecture) {
  int major = 0;
  int minor = 0;
  Check(nvrtcVersion(&major, &minor), "nvrtcVersion");
  LoadBuiltins(major, minor);

  int count = 0;
  Check(nvrtcGetNumSupportedArchs(&count), "nvrtcGetNumSupportedArchs");
  std::vector<int> supported(count);
  Check(nvrtcGetSupportedArchs(supported.data()), "nvrtcGetSupportedArchs");
  const auto newer = std::ranges::upper_bound(supported, architecture);
  if (newer == supported.begin()) {
    Fail(absl::StatusCode::kFailedPrecondition, "the GPU's architecture is sm_", architecture,
         "; expected sm_", supported.front(), " or later");
  }
  emits_ptx_ = newer[-1] != architecture;
  architecture_option_ =
      std::format("--gpu-architecture={}_{}", emits_ptx_ ? "compute" : "sm", newer[-1]);

  identity_ = std::format("NVRTC {}.{} {} {}", major, minor, architecture_option_,
                          absl::StrJoin(kOptions, " "));
  for (const TemplateSource& header : GetTemplateSources()) identity_ += header.text;
  identity_ = ComputeDigest(identity_);
}

NvrtcCompiler::Output NvrtcCompiler::Compile(const ModuleSource& source) const {
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const auto& [name, text] : GetTemplateSources()) {
    names.push_back(name);
    texts.push_back(text);
  }
  nvrtcProgram program = nullptr;
  Check(nvrtcCreateProgram(&program, source.text.c_str(), source.kernel_name.c_str(),
                           static_cast<int>(names.size()), texts.data(), names.data()),
        "nvrtcCreateProgram");
  const absl::Cleanup destroy = [&] { nvrtcDestroyProgram(&program); };
  std::vector<const char*> options(std::from_range, kOptions);
  options.push_back(architecture_option_.c_str());
  const nvrtcResult status =
      nvrtcCompileProgram(program, static_cast<int>(options.size()), options.data());

  const auto read = [&](auto get_size, auto get_bytes, const char* call) {
    size_t size = 0;
    Check(get_size(program, &size), call);
    std::string bytes(size, '\0');
    Check(get_bytes(program, bytes.data()), call);
    return bytes;
  };
  Output output{.log = read(nvrtcGetProgramLogSize, nvrtcGetProgramLog, "nvrtcGetProgramLog")};
  Check(status, "nvrtcCompileProgram", output.log);
  output.ptx = read(nvrtcGetPTXSize, nvrtcGetPTX, "nvrtcGetPTX");
  output.binary = emits_ptx_ ? output.ptx : read(nvrtcGetCUBINSize, nvrtcGetCUBIN, "nvrtcGetCUBIN");
  return output;
}

}  // namespace opwire::gpu
