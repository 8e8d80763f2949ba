add_library(opwire_graph OBJECT
  arena_planner.cc
  attention_expansion.cc
  executable.cc
  fusion.cc
  gradient_sum.cc
  layout.cc
  model.cc
  program.cc
  passes.cc)
target_link_libraries(opwire_graph PUBLIC opwire_ops)
