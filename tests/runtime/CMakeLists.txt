# Free of gRPC and OpenMP, which are not instrumented, so that the thread sanitizer can check it.
add_executable(opwire-runtime-test
  ledger_test.cc machine_test.cc residency_test.cc run_time_history_test.cc scheduling_test.cc
  sessions_test.cc worker_pool_test.cc)
target_link_libraries(opwire-runtime-test PRIVATE opwire_runtime GTest::gtest_main)
add_test(NAME runtime COMMAND opwire-runtime-test --gtest_brief=1)
if(OPWIRE_SANITIZE STREQUAL thread)
  target_sources(opwire-runtime-test PRIVATE visible_mutex.cc)
  set_target_properties(opwire-runtime-test PROPERTIES ENABLE_EXPORTS ON)
endif()
