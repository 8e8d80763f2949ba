add_library(opwire_runtime STATIC
  buffer.cc
  dependency_tracker.cc
  device.cc
  job.cc
  machine.cc
  memory_ledger.cc
  placement.cc
  plan_cache.cc
  runtime.cc
  session.cc
  task.cc
  tenant_quota.cc
  timers.cc
  upload_receiver.cc
  worker_pool.cc)
target_link_libraries(opwire_runtime PUBLIC opwire_kernels absl::cord Threads::Threads)
