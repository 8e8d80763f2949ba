add_subdirectory(core)
add_subdirectory(ir)
add_subdirectory(ops)
add_subdirectory(graph)

# One shared library, so that the server and the GPU library see one copy of these.
add_library(opwire_kernels SHARED)
target_link_libraries(opwire_kernels PUBLIC opwire_core opwire_ir opwire_ops opwire_graph)

add_subdirectory(portable)
add_subdirectory(cpu)
add_subdirectory(gpu)

# The server and a GPU library share C++ types, so both must come from the same headers.
file(GLOB shared_headers core/*.h ir/*.h graph/*.h portable/*.h)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${shared_headers})
set(build_id "${PROJECT_VERSION} ${CMAKE_CXX_COMPILER_VERSION} ${absl_VERSION}")
foreach(header IN LISTS shared_headers)
  file(SHA256 ${header} digest)
  string(SHA256 build_id "${build_id}${digest}")
endforeach()
configure_file(graph/build_id.h.in generated/kernels/graph/build_id.h)
add_library(opwire_build_id INTERFACE)
target_include_directories(opwire_build_id INTERFACE ${CMAKE_CURRENT_BINARY_DIR}/generated)

add_library(opwire_gpu_loader OBJECT graph/gpu_loader.cc graph/self_check.cc)
target_link_libraries(opwire_gpu_loader PRIVATE opwire_build_id opwire_graph)
target_link_libraries(opwire_kernels PRIVATE opwire_gpu_loader ${CMAKE_DL_LIBS})
