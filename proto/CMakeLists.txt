add_library(opwire_proto STATIC opwire/v1/opwire.proto)
target_link_libraries(opwire_proto PUBLIC protobuf::libprotobuf gRPC::grpc++)
target_include_directories(opwire_proto SYSTEM PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}>)

protobuf_generate(TARGET opwire_proto LANGUAGE cpp)
protobuf_generate(TARGET opwire_proto LANGUAGE grpc
  GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc
  PLUGIN "protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>")

# An object library, since nothing refers to it.
add_library(opwire_health_descriptor OBJECT EXCLUDE_FROM_ALL grpc/health/v1/health.proto)
target_link_libraries(opwire_health_descriptor PUBLIC protobuf::libprotobuf)
target_include_directories(opwire_health_descriptor SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
protobuf_generate(TARGET opwire_health_descriptor LANGUAGE cpp)

add_library(opwire_reflection_proto STATIC EXCLUDE_FROM_ALL grpc/reflection/v1/reflection.proto)
target_link_libraries(opwire_reflection_proto PUBLIC protobuf::libprotobuf)
target_include_directories(opwire_reflection_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
protobuf_generate(TARGET opwire_reflection_proto LANGUAGE cpp)
