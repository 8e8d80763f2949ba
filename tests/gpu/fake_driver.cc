// Accepts the kernels that cuDNN compiles as it plans. Every other function of the driver comes
// from CUDA's stub, and fails.
namespace {

int WriteHandle(void** handle) {
  static char object;
  *handle = &object;
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): CUDA's names.
extern "C" {
int cuLibraryLoadData(void** library) { return WriteHandle(library); }
int cuLibraryGetKernel(void** kernel) { return WriteHandle(kernel); }
int cuLibraryUnload(void* /*library*/) { return 0; }
}
// NOLINTEND(readability-identifier-naming)
