# A user's project, which knows only the installed package.
cmake_minimum_required(VERSION 3.28)
project(consumer LANGUAGES C CXX)

# The oldest standard that the client's headers promise.
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

find_package(opwire 0.1 REQUIRED)

add_executable(consumer main.cc)
target_link_libraries(consumer PRIVATE opwire::client)
