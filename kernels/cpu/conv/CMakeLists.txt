find_package(dnnl CONFIG REQUIRED)

target_sources(opwire_cpu PRIVATE
  bind_conv.cc
  bind_matmul.cc
  conv_job.cc
  depthwise_conv.cc
  depthwise_run.cc
  moderate_bf16.cc
  onednn.cc
  onednn_conv.cc
  onednn_matmul.cc
  onednn_piece.cc
  packed_filter.cc
  packing.cc
  product.cc
  tile.cc
  tile_plan.cc
  tiled_conv.cc
  tiled_matmul.cc
  winograd_conv.cc
  winograd_transform.cc)
target_link_libraries(opwire_cpu PRIVATE DNNL::dnnl)
