find_package(httplib CONFIG REQUIRED)

add_library(opwire_test_support STATIC server_process.cc)
target_link_libraries(opwire_test_support
  PUBLIC opwire::client absl::strings absl::time GTest::gtest
  PRIVATE httplib::httplib anl)
