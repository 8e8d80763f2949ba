find_package(httplib CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(opentelemetry-cpp CONFIG REQUIRED COMPONENTS exporters_otlp_grpc)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(re2 CONFIG REQUIRED)

add_library(opwire_telemetry STATIC http_server.cc log.cc metrics.cc telemetry.cc tracer.cc)
target_link_libraries(opwire_telemetry
  PUBLIC opwire_runtime absl::log
  PRIVATE absl::log_initialize gRPC::grpc++ httplib::httplib nlohmann_json::nlohmann_json
    opentelemetry-cpp::otlp_grpc_exporter opentelemetry-cpp::trace prometheus-cpp::core re2::re2)
# Plain HTTP needs none of the library's optional parts, which double its compile time.
set_source_files_properties(http_server.cc PROPERTIES
  COMPILE_OPTIONS
  "-O1;-UCPPHTTPLIB_OPENSSL_SUPPORT;-UCPPHTTPLIB_ZSTD_SUPPORT;-UCPPHTTPLIB_USE_NON_BLOCKING_GETADDRINFO")
