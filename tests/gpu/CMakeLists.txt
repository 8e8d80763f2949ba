add_executable(portable_test portable_test.cc)
target_link_libraries(portable_test PRIVATE opwire_kernels GTest::gtest_main)
add_test(NAME gpu.portable COMMAND portable_test)

add_executable(module_cache_test module_cache_test.cc)
target_link_libraries(module_cache_test PRIVATE opwire_gpu_lowering GTest::gtest_main)
add_test(NAME gpu.module_cache COMMAND module_cache_test)

add_library(opwire_test_gpu MODULE
  block_scheduler.cc host_compiler.cc plain_libraries.cc sealed_memory.cc test_gpu.cc test_stream.cc)
target_compile_definitions(opwire_test_gpu PRIVATE
  OPWIRE_SOURCE_DIR="${PROJECT_SOURCE_DIR}" OPWIRE_HOST_COMPILER="${CMAKE_CXX_COMPILER}")
target_link_libraries(opwire_test_gpu PRIVATE opwire_gpu_lowering opwire_build_id)

add_executable(gpu_pool_test pool_test.cc)
target_compile_definitions(gpu_pool_test PRIVATE
  OPWIRE_TEST_GPU_LIBRARY="$<TARGET_FILE:opwire_test_gpu>")
target_link_libraries(gpu_pool_test PRIVATE opwire_test_support GTest::gtest_main)
add_dependencies(gpu_pool_test opwire_test_gpu opwire-server)
add_test(NAME gpu.pool COMMAND gpu_pool_test)
# The tests share what they compile, and keep it for the next run.
set(kernel_cache OPWIRE_KERNEL_CACHE_DIR=${CMAKE_CURRENT_BINARY_DIR}/kernel-cache)
set_tests_properties(gpu.pool PROPERTIES ENVIRONMENT ${kernel_cache})

if(TARGET opwire_gpu)
  add_executable(cuda_stream_test cuda_stream_test.cc fake_cuda.cc)
  target_link_libraries(cuda_stream_test PRIVATE opwire_cuda_stream opwire_gpu_lowering GTest::gtest_main)
  add_test(NAME gpu.cuda_stream COMMAND cuda_stream_test)

  add_executable(opwire-nvrtc-report nvrtc_report.cc)
  target_link_libraries(opwire-nvrtc-report PRIVATE opwire_cuda)

  add_executable(gpu_plans_test plans_test.cc)
  target_compile_definitions(gpu_plans_test PRIVATE OPWIRE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  target_link_libraries(gpu_plans_test PRIVATE
    opwire_cuda opwire::client GTest::gtest_main nlohmann_json::nlohmann_json)
  add_test(NAME gpu.plans COMMAND gpu_plans_test --gtest_filter=-AttentionPlansTest.*)

  # The stub has the same soname, so only its path can name it as a dependency.
  add_library(fake_driver MODULE fake_driver.cc)
  set_target_properties(fake_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/fake-driver)
  find_program(PATCHELF patchelf REQUIRED)
  add_custom_command(TARGET fake_driver POST_BUILD
    COMMAND ${PATCHELF} --add-needed ${CUDA_cuda_driver_LIBRARY} $<TARGET_FILE:fake_driver>)
  add_dependencies(gpu_plans_test fake_driver)
  add_test(NAME gpu.attention_plans COMMAND gpu_plans_test --gtest_filter=AttentionPlansTest.*)
  set_tests_properties(gpu.attention_plans PROPERTIES
    ENVIRONMENT LD_LIBRARY_PATH=$<TARGET_FILE_DIR:fake_driver>)
  set_tests_properties(gpu.plans gpu.attention_plans PROPERTIES LABELS gpu-plans)

  # On CUDA's stub of a driver, the real library loads, and then says why it has no GPU.
  file(CREATE_LINK ${CUDA_cuda_driver_LIBRARY} ${CMAKE_CURRENT_BINARY_DIR}/libcuda.so.1 SYMBOLIC)
  add_test(NAME gpu.library_loads
    COMMAND opwire-server --require-gpu --listen 127.0.0.1:0 --metrics-listen 127.0.0.1:0)
  set_tests_properties(gpu.library_loads PROPERTIES PASS_REGULAR_EXPRESSION "CUDA found no GPU"
    ENVIRONMENT "LD_LIBRARY_PATH=${CMAKE_CURRENT_BINARY_DIR};CUDA_VISIBLE_DEVICES=-1" TIMEOUT 60)
endif()

opwire_add_conformance_test(conformance.gpu OPWIRE_TEST_DEVICE=gpu)

# The conformance suite on the emulator. It leaves out what would only keep the stand-in's plain
# convolution busy. Further arguments are NAME=VALUE variables.
function(add_emulated_test name configuration filter)
  add_test(NAME ${name} CONFIGURATIONS ${configuration} COMMAND opwire-conformance --gtest_brief=1
    --gtest_filter=-Reference.*:*conv2d_stem:Large.Results*:Large.Strided*:*.LongAttention*${filter})
  set_tests_properties(${name} PROPERTIES LABELS gpu-emulated TIMEOUT 7200 ENVIRONMENT
    "OPWIRE_TEST_DEVICE=gpu;OPWIRE_GPU_LIBRARY=$<TARGET_FILE:opwire_test_gpu>;OPWIRE_REQUIRE_GPU=1;${kernel_cache};${ARGN}")
endfunction()

execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libasan.so
  OUTPUT_VARIABLE asan_runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
set(sanitized OPWIRE_TEST_GPU_SANITIZE=1 LD_PRELOAD=${asan_runtime} ASAN_OPTIONS=detect_leaks=0)
set(sources ${CMAKE_CURRENT_BINARY_DIR}/sources)

set(unsampled :Large.*:IntegerEdges.*:TensorOpEdges.*)
add_emulated_test(emulated.sample "" ${unsampled} OPWIRE_TEST_SAMPLE=2 OPWIRE_TEST_GPU_SOURCES=${sources})
add_emulated_test(emulated.sample_sanitized ci ${unsampled} OPWIRE_TEST_SAMPLE=2 ${sanitized})
add_emulated_test(emulated.all sweep "")
add_emulated_test(emulated.all_sanitized sweep "" ${sanitized})

if(TARGET opwire_gpu)
  add_test(NAME emulated.clear_sources COMMAND ${CMAKE_COMMAND} -E rm -rf ${sources})
  add_test(NAME emulated.nvrtc CONFIGURATIONS ci COMMAND opwire-nvrtc-report ${sources} 90)
  add_test(NAME emulated.nvrtc_all CONFIGURATIONS sweep COMMAND opwire-nvrtc-report ${sources} 75 80 89 100)
  set_tests_properties(emulated.clear_sources PROPERTIES FIXTURES_SETUP no_sources)
  set_tests_properties(emulated.sample PROPERTIES FIXTURES_REQUIRED no_sources FIXTURES_SETUP sources)
  set_tests_properties(emulated.nvrtc emulated.nvrtc_all PROPERTIES
    FIXTURES_REQUIRED sources LABELS gpu-emulated TIMEOUT 7200)
endif()

# Slow, so it runs only under `ctest -C package`.
add_test(NAME package CONFIGURATIONS ci package
  COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package_test.sh $<TARGET_FILE:opwire_test_gpu>)
set_tests_properties(package PROPERTIES LABELS package)
