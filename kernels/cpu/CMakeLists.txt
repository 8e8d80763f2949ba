find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(hwy CONFIG REQUIRED)

add_library(opwire_cpu STATIC
  attention.cc
  binder.cc
  bindings.cc
  copy.cc
  cpu_backend.cc
  formula/code.cc
  formula/idiom.cc
  formula/machine.cc
  formula/map.cc
  formula/pattern.cc
  formula/pixel_tally.cc
  formula/pixelwise.cc
  formula/program.cc
  formula/reduce.cc
  kernel_name.cc
  lower.cc
  parallel.cc
  pool/bind_pool.cc
  pool/gather.cc
  pool/scatter.cc
  pool/windows.cc
  random.cc
  resample.cc
  rows.cc
  softmax.cc
  sort.cc
  transpose.cc)
target_link_libraries(opwire_cpu PUBLIC opwire_kernels hwy::hwy PRIVATE OpenMP::OpenMP_CXX)

# GCC would turn short vector loops into string instructions, which stall after streaming stores.
target_compile_options(opwire_cpu PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-loop-distribute-patterns>)

# Each Highway target is another copy of every kernel to compile, and the others add little. Those
# with vectors of unknown size, such as SVE, are not supported.
target_compile_definitions(opwire_cpu PUBLIC
  "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_SSE2|HWY_NEON_WITHOUT_AES|HWY_EMU128))")

add_subdirectory(conv)
