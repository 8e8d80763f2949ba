#include "kernels/cpu/softmax.h"

#include <algorithm>
#include <limits>

#include "hwy/cache_control.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/softmax.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
// Headers that are compiled for each target follow.
#include "kernels/cpu/math-inl.h"
#include "kernels/cpu/rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

// Works on panels that stay in cache: several whole rows, or some columns of one [length, inner].
template <typename Real>
class SoftmaxKernel {
 public:
  explicit SoftmaxKernel(const SoftmaxPlan& plan) : plan_(plan) {
    constexpr int64_t kRowPanelBytes = 2 << 10;
    constexpr int64_t kColumnPanelBytes = 256 << 10;
    const int64_t line_bytes = plan.length * static_cast<int64_t>(sizeof(Real));
    if (plan.inner == 1) {
      lines_ = std::clamp<int64_t>(kRowPanelBytes / line_bytes, 1, kMaxRows);
      panels_ = CeilDiv(plan.outer, lines_);
      pitch_ = RoundUp(plan.length, kStep);
      room_ = lines_ * pitch_ + 2 * kStep;
    } else {
      const int64_t most = std::clamp<int64_t>(kColumnPanelBytes / line_bytes, 32, kMaxColumns);
      const int64_t cuts =
          std::max(CeilDiv(plan.inner, most / 32 * 32), CeilDiv(plan.threads, plan.outer));
      lines_ = std::min(plan.inner, RoundUp(CeilDiv(plan.inner, cuts), 32));
      panels_ = plan.outer * CeilDiv(plan.inner, lines_);
      pitch_ = RoundUp(lines_, kStep);
      room_ = plan.length * pitch_ + 2 * kStep;
    }
  }

  size_t scratch_bytes() const {
    return std::min<int64_t>(plan_.threads, panels_) * 4 * room_ * sizeof(Real);
  }

  void operator()(const KernelArgs& args) const {
    ParallelFor(plan_.threads, panels_, [&](int64_t begin, int64_t end, int part) {
      Real* scratch = reinterpret_cast<Real*>(args.scratch) + 4 * room_ * part;
      const Work work{{args.inputs.front(), plan_.dtype},
                      {args.inputs.back(), plan_.dtype},
                      {args.outputs.front(), plan_.dtype, plan_.streams},
                      {args.outputs.back(), plan_.dtype, plan_.streams},
                      scratch,
                      scratch + room_,
                      scratch + 2 * room_,
                      scratch + 3 * room_};
      for (int64_t panel = begin; panel < end && !IsCancelled(); ++panel) {
        plan_.inner == 1 ? RunRows(work, panel) : RunColumns(work, panel);
      }
      work.y.Finish();
    });
  }

 private:
  using V = Vector<Real>;
  static constexpr int64_t kStep = kLanes<Real>;
  static constexpr int64_t kMaxRows = 32;
  static constexpr int64_t kMaxColumns = 512;
  // Sums of this many terms are added up in turn, which bounds their error on long lines.
  static constexpr int64_t kBlock = 128;
  static constexpr Real kLowest = -std::numeric_limits<Real>::infinity();
  static constexpr Tag<Real> d{};

  struct Work {
    Source x;
    Source dy;
    Sink y;
    Sink dx;
    Real* weights;
    Real* gradients;
    Real* y_buffer;
    Real* dx_buffer;
  };

  // In place if it can be, and readable for a whole vector more.
  HWY_INLINE const Real* View(const Source& source, int64_t offset, int64_t count,
                              Real* buffer) const {
    if (source.dtype == kTypeOf<Real> &&
        offset + count + kStep <= plan_.outer * plan_.length * plan_.inner) {
      return static_cast<const Real*>(source.data) + offset;
    }
    source.Read(offset, count, buffer);
    return buffer;
  }

  // Exponentials take long enough to hide the fetching of what comes next.
  HWY_INLINE void Prefetch(const Source& source, int64_t offset) const {
    const int64_t last = plan_.outer * plan_.length * plan_.inner - 1;
    hwy::Prefetch(static_cast<const char*>(source.data) +
                  std::min(offset, last) * SizeOf(plan_.dtype));
  }

  HWY_INLINE void Finish(const Work& work, int64_t at, V weight, const Real* dy, V scale,
                         V mean) const {
    const V y = hn::Mul(weight, scale);
    hn::StoreU(y, d, work.y_buffer + at);
    if (plan_.makes_dx)
      hn::StoreU(hn::Mul(y, hn::Sub(hn::LoadU(d, dy), mean)), d, work.dx_buffer + at);
  }

  void Write(const Work& work, int64_t offset, int64_t count) const {
    if (plan_.makes_y) work.y.Write(work.y_buffer, offset, count);
    if (plan_.makes_dx) work.dx.Write(work.dx_buffer, offset, count);
  }

  // Each stage takes all the rows in turn, so that short rows overlap in the processor.
  void RunRows(const Work& work, int64_t panel) const {
    const int64_t length = plan_.length;
    const int64_t rows = std::min(lines_, plan_.outer - panel * lines_);
    const int64_t offset = panel * lines_ * length;
    const int64_t ahead = offset + lines_ * length * 2;
    const Real* x = View(work.x, offset, rows * length, work.y_buffer);
    const Real* dy = plan_.makes_dx ? View(work.dy, offset, rows * length, work.gradients) : x;
    const int64_t last = pitch_ - kStep;
    const auto real = hn::FirstN(d, length - last);
    const auto load_last = [&](const Real* row, Real other) HWY_ATTR {
      return hn::IfThenElse(real, hn::LoadU(d, row + last), hn::Set(d, other));
    };

    Real largest[kMaxRows];
    for (int64_t row = 0; row < rows; ++row) {
      V max = load_last(x + row * length, kLowest);
      for (int64_t i = 0; i < last; i += kStep)
        max = hn::Max(max, hn::LoadU(d, x + row * length + i));
      largest[row] = hn::ReduceMax(d, max);
    }

    Real scales[kMaxRows];
    Real means[kMaxRows];
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t start = row * length;
      Real* weights = work.weights + row * pitch_;
      const V max = hn::Set(d, largest[row]);
      V sum = math::BoundedExp(hn::Sub(load_last(x + start, kLowest), max));
      hn::StoreU(sum, d, weights + last);
      V dot = hn::Mul(sum, load_last(dy + start, 0));
      for (int64_t block = 0; block < last; block += kBlock * kStep) {
        V block_sum = hn::Zero(d);
        V block_dot = hn::Zero(d);
        for (int64_t i = block, end = std::min(last, block + kBlock * kStep); i < end; i += kStep) {
          Prefetch(work.x, ahead + start + i);
          Prefetch(work.dy, ahead + start + i);
          const V weight = math::BoundedExp(hn::Sub(hn::LoadU(d, x + start + i), max));
          hn::StoreU(weight, d, weights + i);
          block_sum = hn::Add(block_sum, weight);
          block_dot = hn::MulAdd(weight, hn::LoadU(d, dy + start + i), block_dot);
        }
        sum = hn::Add(sum, block_sum);
        dot = hn::Add(dot, block_dot);
      }
      const Real total = hn::ReduceSum(d, sum);
      scales[row] = 1 / total;
      means[row] = hn::ReduceSum(d, dot) / total;
    }

    for (int64_t row = 0; row < rows; ++row) {
      const V scale = hn::Set(d, scales[row]);
      const V mean = hn::Set(d, means[row]);
      for (int64_t i = 0; i < length; i += kStep) {
        const int64_t at = row * length + i;
        Finish(work, at, hn::LoadU(d, work.weights + row * pitch_ + i), dy + at, scale, mean);
      }
    }
    Write(work, offset, rows * length);
  }

  void RunColumns(const Work& work, int64_t panel) const {
    const int64_t cuts = CeilDiv(plan_.inner, lines_);
    const auto origin_of = [&](int64_t number) {
      return number / cuts * plan_.length * plan_.inner + number % cuts * lines_;
    };
    const int64_t origin = origin_of(panel);
    const int64_t next = origin_of(panel + 1);
    const int64_t width = std::min(lines_, plan_.inner - panel % cuts * lines_);
    const auto view = [&](const Source& source, int64_t row, Real* buffer) HWY_ATTR {
      return View(source, origin + row * plan_.inner, width, buffer + row * pitch_);
    };

    struct Column {
      V max, sum, dot, block_sum, block_dot;
    } columns[kMaxColumns / kStep];
    const int64_t vectors = CeilDiv(width, kStep);
    const V zero = hn::Zero(d);
    for (int64_t i = 0; i < vectors; ++i)
      columns[i] = {hn::Set(d, kLowest), zero, zero, zero, zero};
    for (int64_t row = 0; row < plan_.length; ++row) {
      const Real* x = view(work.x, row, work.weights);
      for (int64_t i = 0; i < vectors; ++i)
        columns[i].max = hn::Max(columns[i].max, hn::LoadU(d, x + i * kStep));
    }

    for (int64_t row = 0; row < plan_.length; ++row) {
      const Real* x = view(work.x, row, work.weights);
      const Real* dy = plan_.makes_dx ? view(work.dy, row, work.gradients) : x;
      Real* weights = work.weights + row * pitch_;
      for (int64_t i = 0; i < vectors; ++i) {
        Prefetch(work.x, next + row * plan_.inner + i * kStep);
        Prefetch(work.dy, origin + (row + 4) * plan_.inner + i * kStep);
        Column& column = columns[i];
        const V weight = math::BoundedExp(hn::Sub(hn::LoadU(d, x + i * kStep), column.max));
        column.block_sum = hn::Add(column.block_sum, weight);
        column.block_dot = hn::MulAdd(weight, hn::LoadU(d, dy + i * kStep), column.block_dot);
        hn::StoreU(weight, d, weights + i * kStep);
      }
      if ((row + 1) % kBlock != 0 && row + 1 != plan_.length) continue;
      for (Column& column : absl::MakeSpan(columns, vectors)) {
        column = {column.max, hn::Add(column.sum, column.block_sum),
                  hn::Add(column.dot, column.block_dot), zero, zero};
      }
    }

    for (Column& column : absl::MakeSpan(columns, vectors)) {
      column.dot = hn::Div(column.dot, column.sum);
      column.sum = hn::Div(hn::Set(d, 1), column.sum);
    }
    // Whole rows follow each other in memory, so they are written several at a time.
    const int64_t batch = cuts == 1 ? CeilDiv(kMaxColumns, width) : 1;
    for (int64_t first = 0; first < plan_.length; first += batch) {
      const int64_t rows = std::min(batch, plan_.length - first);
      for (int64_t row = 0; row < rows; ++row) {
        const Real* weights = work.weights + (first + row) * pitch_;
        const Real* dy = plan_.makes_dx ? view(work.dy, first + row, work.gradients) : weights;
        for (int64_t i = 0; i < vectors; ++i) {
          Finish(work, row * width + i * kStep, hn::LoadU(d, weights + i * kStep), dy + i * kStep,
                 columns[i].sum, columns[i].dot);
        }
      }
      Write(work, origin + first * plan_.inner, rows * width);
    }
  }

  SoftmaxPlan plan_;
  int64_t lines_;  // rows or columns in a panel
  int64_t panels_;
  int64_t pitch_;  // between rows of weights
  int64_t room_;   // elements in each buffer
};

Kernel MakeSoftmax(const SoftmaxPlan& plan) {
  return plan.dtype == DType::kF64 ? KernelOf("softmax", SoftmaxKernel<double>(plan))
                                   : KernelOf("softmax", SoftmaxKernel<float>(plan));
}

}  // namespace
}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opwire::cpu {
namespace {

HWY_EXPORT(MakeSoftmax);

int AxisOf(const Node& node) {
  if (const auto* softmax = node.As<Softmax>()) return softmax->axis;
  const auto* gradient = node.As<SoftmaxGrad>();
  return gradient != nullptr ? gradient->axis : -1;
}

}  // namespace

bool HasSoftmaxKernel(const Graph& graph, const Node& node) {
  const int axis = AxisOf(node);
  if (axis < 0) return false;
  const SoftmaxPlan plan(graph.values[node.inputs[0]], axis);
  constexpr int64_t kMaxPanel = 1 << 18;
  return plan.length * (plan.inner == 1 ? 1 : 32) <= kMaxPanel;
}

bool BindSoftmax(Binder& binder, const Node& node) {
  if (!HasSoftmaxKernel(binder.graph(), node)) return false;
  SoftmaxPlan plan(binder.desc(node.inputs[0]), AxisOf(node));
  plan.makes_y = node.As<Softmax>() != nullptr;
  Step step{.inputs = node.inputs, .outputs = node.outputs};
  Cost cost = CostOf(binder.graph(), node);
  for (const Node* reader : binder.ReadersOf(node.inputs[0])) {
    if (plan.makes_y && reader->As<SoftmaxGrad>() != nullptr && AxisOf(*reader) == AxisOf(node) &&
        reader->inputs[0] == node.inputs[0] && !binder.IsCovered(*reader) &&
        binder.IsReady(reader->inputs[1])) {
      binder.Cover(*reader);
      step.inputs = reader->inputs;
      step.outputs.push_back(reader->outputs[0]);
      cost.bytes *= 2;
      break;
    }
  }
  plan.makes_dx = step.inputs.size() == 2;
  plan.threads = binder.ThreadsFor(cost);
  plan.streams = binder.Streams(cost);
  step.kernel = HWY_DYNAMIC_DISPATCH(MakeSoftmax)(plan);
  binder.AddStep(std::move(step));
  return true;
}

}  // namespace opwire::cpu
#endif
