add_library(opwire_core OBJECT cancellation.cc host_pool.cc tensor_desc.cc text.cc)
target_link_libraries(opwire_core PUBLIC
  absl::flat_hash_map absl::flat_hash_set absl::hash absl::inlined_vector absl::statusor
  absl::str_format absl::strings absl::synchronization absl::time)
