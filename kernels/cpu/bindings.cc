#include <vector>

#include "kernels/cpu/attention.h"
#include "kernels/cpu/binder.h"
#include "kernels/cpu/conv/conv.h"
#include "kernels/cpu/copy.h"
#include "kernels/cpu/formula/map.h"
#include "kernels/cpu/formula/pixelwise.h"
#include "kernels/cpu/formula/reduce.h"
#include "kernels/cpu/pool/pool.h"
#include "kernels/cpu/random.h"
#include "kernels/cpu/resample.h"
#include "kernels/cpu/softmax.h"
#include "kernels/cpu/sort.h"

namespace opwire::cpu {

absl::Span<const BindFunction> Bindings() {
  static const std::vector<BindFunction> kBindings = {
      BindConv, BindMatMul,      BindMap,     BindReduce,    BindCopy,   BindSoftmax, BindResample,
      BindPool, BindMaxPoolGrad, BindMoments, BindAttention, BindRandom, BindSort,
  };
  return kBindings;
}

}  // namespace opwire::cpu
