#include <algorithm>
#include <numeric>
#include <utility>

#include "tests/ops/reference/reference.h"

namespace opwire::test::reference {
namespace {

// Python's range(size)[start:end:step].
Shape Picked(int64_t size, int64_t start, int64_t end, int64_t step) {
  const auto bound = [&](int64_t index) {
    if (index < 0) index += size;
    return step > 0 ? std::clamp<int64_t>(index, 0, size)
                    : std::clamp<int64_t>(index, -1, size - 1);
  };
  Shape picked;
  for (int64_t i = bound(start); step > 0 ? i < bound(end) : i > bound(end); i += step)
    picked.push_back(i);
  return picked;
}

Evaluation Slice(const Inputs& inputs, const Attrs& attrs) {
  const Values& x = inputs[0];
  const Shape starts = attrs.Ints({"starts"}, 1, 0), ends = attrs.Ints({"ends"}, 1, 0);
  const int count = static_cast<int>(starts.size());
  const Shape steps = attrs.Ints({"strides"}, count, 1);
  Shape axes = attrs.Ints({"axes"}, count, 0);
  if (attrs.Find({"axes"}) == nullptr) std::iota(axes.begin(), axes.end(), 0);

  Values y;
  Shape sources = {0};
  for (int axis = 0; axis < x.rank(); ++axis) {
    const int64_t size = x.shape[axis];
    Shape picked = Picked(size, 0, size, 1);
    for (int i = 0; i < count; ++i) {
      if ((axes[i] + x.rank()) % x.rank() == axis)
        picked = Picked(size, starts[i], ends[i], steps[i]);
    }
    y.shape.push_back(std::ssize(picked));
    for (const int64_t outer : std::exchange(sources, {})) {
      for (const int64_t index : picked) sources.push_back(outer * size + index);
    }
  }
  for (const int64_t source : sources) y.data.push_back(x.data[source]);
  return {{std::move(y)}, [sources, shape = x.shape](const Values& dy) {
            Values dx = Zeros(shape);
            for (int64_t i = 0; i < dy.size(); ++i) dx.data[sources[i]] = dy.data[i];
            return std::vector{dx};
          }};
}

const Registration kSlice({"slice"}, Slice);

}  // namespace
}  // namespace opwire::test::reference
