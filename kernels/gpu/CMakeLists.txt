find_package(OpenSSL REQUIRED COMPONENTS Crypto)

# The headers that generated source includes, as strings. Editing one configures again.
file(GLOB templates RELATIVE ${PROJECT_SOURCE_DIR} CONFIGURE_DEPENDS templates/*)
list(APPEND templates
  kernels/core/dtype.h kernels/core/element.h kernels/core/geometry.h kernels/ir/instruction.h
  kernels/portable/arithmetic.h kernels/portable/resample_axis.h kernels/portable/scalar_functions.h
  kernels/portable/axis_functions.h kernels/portable/philox.h
  kernels/portable/window_functions.h kernels/portable/window_walk.h)
foreach(name IN LISTS templates)
  file(READ ${PROJECT_SOURCE_DIR}/${name} text)
  string(APPEND template_entries "      {\"${name}\", R\"source(${text})source\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${name})
endforeach()
configure_file(template_sources.cc.in template_sources.cc @ONLY)

# Needs no CUDA, and also serves the tests' stand-in for a GPU.
add_library(opwire_gpu_lowering STATIC
  batching.cc
  codegen/formula_emitter.cc
  codegen/formula_group.cc
  codegen/formula_kernels.cc
  codegen/launch.cc
  codegen/movement_kernels.cc
  codegen/stencil_plan.cc
  codegen/window_kernels.cc
  disk_cache.cc
  library_lowering.cc
  lowering.cc
  module_cache.cc
  ${CMAKE_CURRENT_BINARY_DIR}/template_sources.cc)
target_link_libraries(opwire_gpu_lowering PUBLIC opwire_kernels PRIVATE absl::log OpenSSL::Crypto)

# Builds the library, wherever it can be built.
add_custom_target(gpu-library)

find_package(CUDAToolkit 13 QUIET)
find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS}
  PATHS /usr/include /usr/include/${CMAKE_SYSTEM_PROCESSOR}-linux-gnu NO_CMAKE_FIND_ROOT_PATH)
find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR}
  PATHS /usr/lib/${CMAKE_SYSTEM_PROCESSOR}-linux-gnu NO_CMAKE_FIND_ROOT_PATH)
file(GLOB python_includes ${CMAKE_PREFIX_PATH}/lib/python3.*/site-packages/include)
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ${python_includes})
if(NOT (CUDAToolkit_FOUND AND CUDNN_INCLUDE_DIR AND CUDNN_LIBRARY AND CUDNN_FRONTEND_INCLUDE_DIR))
  message(NOTICE "Not building the GPU library: it needs the CUDA 13 toolkit, cuDNN 9 and cudnn-frontend")
  return()
endif()

# cuDNN is often in the system's own directories. Searching those would also find the system's C and C++
# libraries before the compiler's, so it is used through a directory of links.
set(cudnn_links ${CMAKE_CURRENT_BINARY_DIR}/cudnn)
cmake_path(GET CUDNN_LIBRARY PARENT_PATH cudnn_library_dir)
file(GLOB cudnn_files ${CUDNN_INCLUDE_DIR}/cudnn*.h ${cudnn_library_dir}/libcudnn*.so*)
file(MAKE_DIRECTORY ${cudnn_links})
foreach(file IN LISTS cudnn_files)
  cmake_path(GET file FILENAME name)
  file(CREATE_LINK ${file} ${cudnn_links}/${name} SYMBOLIC)
endforeach()
add_library(opwire_cuda_headers INTERFACE)
target_include_directories(opwire_cuda_headers SYSTEM INTERFACE ${cudnn_links} ${CUDAToolkit_INCLUDE_DIRS})

# Everything that calls only the CUDA runtime, which tests can replace.
add_library(opwire_cuda_stream STATIC
  completion_queue.cc cuda_device.cc cuda_graph.cc cuda_status.cc cuda_stream.cc)
target_link_libraries(opwire_cuda_stream PUBLIC opwire_kernels opwire_cuda_headers)

add_library(opwire_cuda STATIC
  cublas_gemm.cc cuda_module.cc cudnn_attention.cc cudnn_conv.cc nvrtc_compiler.cc)
target_include_directories(opwire_cuda SYSTEM PRIVATE ${CUDNN_FRONTEND_INCLUDE_DIR})
target_link_libraries(opwire_cuda PUBLIC opwire_gpu_lowering opwire_cuda_stream
  CUDA::cudart CUDA::cublas CUDA::cublasLt CUDA::nvrtc ${cudnn_links}/libcudnn.so.9)
# They only build plans, and take far longer to compile when optimised.
set_source_files_properties(cudnn_attention.cc cudnn_conv.cc PROPERTIES COMPILE_OPTIONS -O0)

add_library(opwire_gpu MODULE cuda_backend.cc)
# Naming the driver stops the loading at once where there is none, before cuBLAS takes 200 MB.
target_link_libraries(opwire_gpu PRIVATE CUDA::cuda_driver opwire_cuda opwire_build_id)
target_link_options(opwire_gpu PRIVATE
  LINKER:--exclude-libs,ALL LINKER:--no-as-needed LINKER:--no-undefined)
set_target_properties(opwire_gpu PROPERTIES CXX_VISIBILITY_PRESET hidden)
add_dependencies(gpu-library opwire_gpu)
