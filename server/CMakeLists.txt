add_compile_definitions(OPWIRE_VERSION="${PROJECT_VERSION}")

add_subdirectory(runtime)
add_subdirectory(telemetry)
add_subdirectory(rpc)

find_package(CLI11 CONFIG REQUIRED)
add_executable(opwire-server flags.cc main.cc process.cc)
set_source_files_properties(flags.cc PROPERTIES COMPILE_OPTIONS -O1)
target_link_libraries(opwire-server PRIVATE
  opwire_cpu opwire_health_descriptor opwire_rpc CLI11::CLI11 absl::status_builder)
