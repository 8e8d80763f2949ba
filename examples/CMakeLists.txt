add_executable(train_digits train_digits.cc)
target_link_libraries(train_digits PRIVATE opwire::client)
