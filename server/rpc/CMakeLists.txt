find_package(OpenSSL REQUIRED)
find_package(re2 CONFIG REQUIRED)

add_library(opwire_rpc STATIC
  access.cc
  calls.cc
  codec.cc
  execute_call.cc
  goaway.cc
  inquiry.cc
  outbox.cc
  read_gate.cc
  server.cc
  session_call.cc
  token_file.cc
  token_parser.cc
  wire.cc)
target_link_libraries(opwire_rpc
  PUBLIC opwire_telemetry
  PRIVATE opwire_proto opwire_reflection_proto absl::status_builder OpenSSL::SSL re2::re2)
