# Reference ops register themselves, so a new file in reference/ needs only a line here.
add_executable(opwire-conformance
  case_file.cc conformance.cc random_cases.cc values.cc
  random_graph.cc random_layers.cc random_tensor_ops.cc
  reference/arithmetic.cc
  reference/activations.cc
  reference/batch_norm.cc
  reference/convolution.cc
  reference/indexing.cc
  reference/layers.cc
  reference/logic.cc
  reference/movement.cc
  reference/pooling.cc
  reference/reference.cc
  reference/slice.cc
  reference/stochastic.cc
  reference/tape.cc
  reference/windows.cc
  cases_test.cc
  edges_test.cc
  generated_test.cc
  graph_test.cc
  integers_test.cc
  layers_test.cc
  large_test.cc
  tensor_ops_test.cc)
target_link_libraries(opwire-conformance PRIVATE opwire_test_support nlohmann_json::nlohmann_json)
set_source_files_properties(case_file.cc PROPERTIES
  COMPILE_DEFINITIONS OPWIRE_SOURCE_DATA="${PROJECT_SOURCE_DIR}/tests/data")
set_source_files_properties(values.cc reference/convolution.cc PROPERTIES COMPILE_OPTIONS -O2)

# Runs the suite against a server with the given NAME=VALUE variables; see conformance.h.
function(opwire_add_conformance_test name)
  add_test(NAME ${name} COMMAND opwire-conformance --gtest_brief=1 --gtest_filter=-Reference.*)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${ARGN}" SKIP_RETURN_CODE 77 LABELS conformance)
endfunction()

add_test(NAME conformance.reference COMMAND opwire-conformance --gtest_filter=Reference.*)
opwire_add_conformance_test(conformance.cpu)
opwire_add_conformance_test(conformance.cpu_avx2 ONEDNN_MAX_CPU_ISA=AVX2 OPWIRE_MAX_CPU_ISA=AVX2)
