target_sources(opwire_kernels PRIVATE
  axis_kernels.cc
  formula_kernels.cc
  lattice_plan.cc
  portable.cc
  window_kernels.cc)
