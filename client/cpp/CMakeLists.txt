# Also a project of its own, for a machine that has gRPC but not what the server needs.
if(NOT TARGET opwire_proto)
  cmake_minimum_required(VERSION 3.28)
  file(STRINGS ../../CMakeLists.txt project_line REGEX "^project")
  string(REGEX MATCH "[0-9][0-9.]+" version "${project_line}")
  project(opwire VERSION ${version} LANGUAGES C CXX)
  set(CMAKE_CXX_STANDARD 20)
  set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
  set(CMAKE_POSITION_INDEPENDENT_CODE ON)
  # A prebuilt Abseil has another ABI without NDEBUG.
  add_compile_definitions(NDEBUG)
  find_package(Threads REQUIRED)
  find_package(absl CONFIG REQUIRED)
  find_package(Protobuf CONFIG REQUIRED)
  find_package(gRPC CONFIG REQUIRED)
  add_subdirectory(../../proto proto)
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(opwire_client STATIC
  src/buffers.cc src/channel.cc src/client.cc src/codec.cc src/connection.cc src/definition.cc
  src/drain_watcher.cc src/endpoint.cc src/graph.cc src/outbox.cc src/replicas.cc src/resident.cc
  src/session.cc src/submission.cc src/tensor.cc)
add_library(opwire::client ALIAS opwire_client)
set_target_properties(opwire_client PROPERTIES EXPORT_NAME client)
target_compile_features(opwire_client PUBLIC cxx_std_20)
target_include_directories(opwire_client PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_link_libraries(opwire_client
  PUBLIC absl::span absl::statusor absl::time
  PRIVATE opwire_proto absl::cord absl::flat_hash_map absl::strings absl::synchronization
          utf8_range::utf8_validity Threads::Threads)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/opwire)
write_basic_package_version_file(opwire-config-version.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS opwire_client opwire_proto EXPORT opwire-targets
  ARCHIVE COMPONENT client
  INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/ TYPE INCLUDE COMPONENT client)
install(EXPORT opwire-targets NAMESPACE opwire:: DESTINATION ${package_dir} COMPONENT client)
install(FILES opwire-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/opwire-config-version.cmake
  DESTINATION ${package_dir} COMPONENT client)
