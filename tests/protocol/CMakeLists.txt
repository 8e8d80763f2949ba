add_library(opwire_protocol_fixture STATIC fixture.cc)
target_link_libraries(opwire_protocol_fixture PUBLIC opwire_test_support GTest::gtest_main)
target_compile_options(opwire_protocol_fixture PRIVATE -O2)

add_executable(opwire-protocol-test raw_client.cc execute_test.cc session_test.cc)
target_link_libraries(opwire-protocol-test PRIVATE opwire_protocol_fixture opwire_proto)
add_test(NAME protocol COMMAND opwire-protocol-test --gtest_brief=1)

# These include no gRPC header, so a sanitized build of them is quick.
add_executable(opwire-client-test
  client_test.cc donation_test.cc drain_callback_test.cc graph_test.cc outage_test.cc
  parameters_test.cc proxy_test.cc)
target_link_libraries(opwire-client-test PRIVATE opwire_protocol_fixture)
add_test(NAME protocol.client COMMAND opwire-client-test --gtest_brief=1)

find_package(OpenSSL REQUIRED COMPONENTS Crypto)
add_executable(opwire-scenario-test scenario_test.cc)
target_link_libraries(opwire-scenario-test
  PRIVATE opwire_test_support absl::status_macros GTest::gtest_main OpenSSL::Crypto)
target_compile_definitions(opwire-scenario-test
  PRIVATE OPWIRE_SCENARIOS="${PROJECT_SOURCE_DIR}/tests/data/client_scenarios.txt")
add_test(NAME scenarios COMMAND opwire-scenario-test --gtest_brief=1)

set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
add_test(NAME package.install
  COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --component client --prefix ${prefix})
add_test(NAME package.consume
  COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${CMAKE_CURRENT_SOURCE_DIR}/consumer ${CMAKE_CURRENT_BINARY_DIR}/consumer
    --build-generator ${CMAKE_GENERATOR} --build-noclean
    --build-options -Dopwire_ROOT=${prefix} "-DCMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH}"
      -DCMAKE_C_COMPILER=${CMAKE_C_COMPILER} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
      "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}"
    --test-command consumer)
set_tests_properties(package.install PROPERTIES FIXTURES_SETUP installed_client)
set_tests_properties(package.consume PROPERTIES FIXTURES_REQUIRED installed_client)
