#include "kernels/ops/registry.h"

#include <algorithm>
#include <iterator>

#include "absl/base/no_destructor.h"
#include "absl/strings/match.h"
#include "kernels/core/text.h"

namespace opwire {

const std::vector<OpDef>& AllOps() {
  static const absl::NoDestructor<std::vector<OpDef>> kOps([] {
    std::vector<OpDef> ops;
    for (const auto family :
         {ConvolutionOps, PoolingOps, InterpolationOps, NormalizationOps, ActivationOps,
          ArithmeticOps, ElementaryOps, LogicOps, ProductOps, AttentionOps, ReductionOps,
          IndexingOps, CreationOps, RandomOps, MovementOps, PaddingOps, LossOps, OptimizerOps}) {
      std::ranges::move(family(), std::back_inserter(ops));
    }
    return ops;
  }());
  return *kOps;
}

const OpDef& FindOp(std::string_view name) {
  for (const OpDef& op : AllOps()) {
    if (absl::EqualsIgnoreCase(op.name, name)) return op;
  }
  std::vector<std::string_view> names;
  std::ranges::transform(AllOps(), std::back_inserter(names), &OpDef::name);
  Refuse("unknown op ", Quote(name), Suggest(name, names));
}

}  // namespace opwire
