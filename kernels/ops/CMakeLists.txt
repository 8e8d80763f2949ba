add_library(opwire_ops OBJECT
  activation.cc
  arithmetic.cc
  attention.cc
  attributes.cc
  axis_view.cc
  convolution.cc
  creation.cc
  elementary.cc
  indexing.cc
  interpolation.cc
  logic.cc
  loss.cc
  movement.cc
  normalization.cc
  op.cc
  optimizer.cc
  padding.cc
  pooling.cc
  product.cc
  random.cc
  reduction.cc
  registry.cc
  window.cc)
target_link_libraries(opwire_ops PUBLIC opwire_ir)
