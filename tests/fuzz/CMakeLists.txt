add_executable(opwire-fuzz EXCLUDE_FROM_ALL fuzzer.cc mutator.cc player.cc)
target_link_libraries(opwire-fuzz PRIVATE opwire_cpu opwire_proto opwire_rpc)

# It links only in that build. The others know its sources, for the linter.
if(OPWIRE_SANITIZE STREQUAL address)
  target_compile_options(opwire-fuzz PRIVATE -fno-sanitize-coverage=inline-8bit-counters,pc-table)
  target_link_options(opwire-fuzz PRIVATE -fsanitize=fuzzer)
endif()
