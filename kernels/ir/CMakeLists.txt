add_library(opwire_ir OBJECT builder.cc formula_writer.cc geometry_queries.cc graph.cc)
target_link_libraries(opwire_ir PUBLIC opwire_core)
