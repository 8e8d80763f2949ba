add_library(opwire_kernel_harness STATIC harness.cc)
target_link_libraries(opwire_kernel_harness PUBLIC opwire_cpu GTest::gtest_main)

add_executable(conv_test conv_onednn_test.cc conv_passes_test.cc conv_test.cc conv_values_test.cc matmul_test.cc)
target_link_libraries(conv_test PRIVATE opwire_kernel_harness GTest::gmock)
gtest_discover_tests(conv_test)
gtest_discover_tests(conv_test TEST_PREFIX Avx2. TEST_FILTER *OneDnn* PROPERTIES ENVIRONMENT ONEDNN_MAX_CPU_ISA=AVX2)

add_executable(cpu_kernels_test
  attention_test.cc axis_test.cc cost_test.cc cpu_backend_test.cc extreme_calls.cc formula_test.cc
  gradient_sum_test.cc idiom_test.cc pool_test.cc random_test.cc)
target_link_libraries(cpu_kernels_test PRIVATE opwire_kernel_harness)
gtest_discover_tests(cpu_kernels_test)
