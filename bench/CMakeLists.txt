find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

add_executable(opwire-bench round_trips.cc socket_echo.cc)
target_link_libraries(opwire-bench PRIVATE opwire::client CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(opwire-bench PRIVATE OPWIRE_WORKLOADS="${CMAKE_CURRENT_SOURCE_DIR}/workloads.json")

add_executable(opwire-overload overload.cc)
target_link_libraries(opwire-overload PRIVATE opwire::client CLI11::CLI11 nlohmann_json::nlohmann_json)
set_source_files_properties(overload.cc PROPERTIES COMPILE_OPTIONS -O0)

add_executable(opwire-plan plan.cc)
target_link_libraries(opwire-plan PRIVATE
  opwire_gpu_lowering opwire::client CLI11::CLI11 nlohmann_json::nlohmann_json)
set_source_files_properties(plan.cc PROPERTIES COMPILE_OPTIONS -O0)

add_custom_target(benchmarks DEPENDS opwire-bench opwire-plan)
