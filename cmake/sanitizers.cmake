# Instruments everything, with Clang. The libraries are prebuilt, and so are not instrumented.
set(OPWIRE_SANITIZE "" CACHE STRING "address (with undefined behaviour and fuzzing), thread, or empty")
if(NOT OPWIRE_SANITIZE)
  return()
endif()

set(CMAKE_CXX_FLAGS_RELEASE "-O1 -gline-tables-only -fno-omit-frame-pointer")
set(CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit ON)
# Keeps Abseil's containers as the prebuilt libraries lay them out.
add_compile_definitions(NDEBUG_SANITIZER)
# Later versions spell the names of some templates unlike GCC, which built the libraries.
add_compile_options(-fclang-abi-compat=17)

if(OPWIRE_SANITIZE STREQUAL address)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all
    -fsanitize-coverage=inline-8bit-counters,pc-table
    -fsanitize-ignorelist=${CMAKE_CURRENT_LIST_DIR}/sanitizer_ignorelist.txt)
  add_link_options(-fsanitize=address,undefined)
  # Protobuf's headers mark a repeated field's spare room, and its library fills it unawares.
  cmake_language(DEFER CALL
    target_compile_definitions opwire_proto PUBLIC __SANITIZER_DISABLE_CONTAINER_OVERFLOW__)
elseif(OPWIRE_SANITIZE STREQUAL thread)
  add_compile_options(-fsanitize=thread)
  add_link_options(-fsanitize=thread)
else()
  message(FATAL_ERROR "OPWIRE_SANITIZE is ${OPWIRE_SANITIZE}; it must be address or thread")
endif()
