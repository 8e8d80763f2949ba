// The headers that generated source may include, built into the library.
#pragma once

#include <span>

namespace opwire::gpu {

struct TemplateSource {
  const char* name;  // as an #include spells it
  const char* text;
};

// The standard headers among them are empty, since templates/prelude.cuh stands in for them.
std::span<const TemplateSource> GetTemplateSources();

}  // namespace opwire::gpu
