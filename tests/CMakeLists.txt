find_package(GTest CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
include(GoogleTest)

# Tests spend their time in the product, and build much sooner this way.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O1>)

add_subdirectory(support)
add_subdirectory(kernels)
add_subdirectory(runtime)
add_subdirectory(ops)
add_subdirectory(protocol)
add_subdirectory(gpu)
add_subdirectory(fuzz)
add_subdirectory(python)
