#include "kernels/cpu/formula/reduce.h"

#include <algorithm>
#include <limits>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/formula/reduce.cc"
#include "hwy/foreach_target.h"  // IWYU pragma: keep
// Headers that are compiled for each target follow.
#include "kernels/cpu/formula/machine-inl.h"
#include "kernels/cpu/math-inl.h"

HWY_BEFORE_NAMESPACE();
namespace opwire::cpu::HWY_NAMESPACE {
namespace {

struct Sum {
  static constexpr double kIdentity = 0;
  static constexpr Opcode kOpcode = Opcode::kAddTo;
  template <typename V>
  static HWY_INLINE V Join(V a, V b) {
    return hn::Add(a, b);
  }
  template <typename V>
  static HWY_INLINE double JoinLanes(V a) {
    return hn::ReduceSum(hn::DFromV<V>(), a);
  }
};

struct Largest {
  static constexpr double kIdentity = -std::numeric_limits<double>::infinity();
  static constexpr Opcode kOpcode = Opcode::kKeepLargest;
  template <typename V>
  static HWY_INLINE V Join(V a, V b) {
    return math::Max(a, b);
  }
  template <typename V>
  static HWY_INLINE double JoinLanes(V a) {
    const hn::DFromV<V> d;
    return hn::AllFalse(d, hn::IsNaN(a)) ? hn::ReduceMax(d, a)
                                         : std::numeric_limits<double>::quiet_NaN();
  }
};

template <typename Kind, typename Real>
HWY_INLINE Vector<Real> LoadOrIdentity(const Real* from, int64_t count) {
  const Tag<Real> d;
  return hn::IfThenElse(hn::FirstN(d, count), hn::LoadU(d, from), hn::Set(d, Kind::kIdentity));
}

// totals[i] = Join(totals[i], from[i])
template <typename Kind, typename Real>
HWY_INLINE void JoinInto(double* totals, const Real* from, int64_t count) {
  const auto join = [&](auto d, int64_t i) HWY_ATTR {
    const auto narrow = hn::LoadU(hn::Rebind<Real, decltype(d)>(), from + i);
    if constexpr (sizeof(Real) == 8) {
      hn::StoreU(Kind::Join(hn::LoadU(d, totals + i), narrow), d, totals + i);
    } else {
      hn::StoreU(Kind::Join(hn::LoadU(d, totals + i), hn::PromoteTo(d, narrow)), d, totals + i);
    }
  };
  int64_t i = 0;
  for (; i + kLanes<double> <= count; i += kLanes<double>) join(Tag<double>(), i);
  for (; i < count; ++i) join(hn::CappedTag<double, 1>(), i);
}

// Tiles are joined element by element in the working type, a few at a time, and each such block is
// then folded into totals in f64.
template <typename Real, typename Kind>
class Reducer {
 public:
  Reducer(Program program, double divisor, int threads)
      : program_(std::move(program)), divisor_(divisor), threads_(threads) {
    outputs_ = program_.kept_tiles * program_.ElementsOf(program_.output(), program_.tile[0].count);
    // Threads that share out the reduced axes each read one stretch of memory, but need totals.
    shares_reduced_ = threads > 1 && program_.reduced_tiles >= threads * int64_t{8};
  }

  size_t scratch_bytes() const {
    return shares_reduced_ ? threads_ * program_.results() * outputs_ * sizeof(double) : 0;
  }

  void operator()(const KernelArgs& args) const {
    const auto finish = [&](size_t result, int64_t offset, double* totals, int64_t count) HWY_ATTR {
      const Vector<double> divisor = hn::Set(Tag<double>(), divisor_);
      for (int64_t i = 0; divisor_ != 1 && i < count; i += kLanes<double>) {
        StoreNarrow(hn::Div(LoadWide(totals + i), divisor), totals + i);
      }
      Sink{args.outputs[result], program_.output_types[result]}.Write(totals, offset, count);
    };
    if (!shares_reduced_) {
      ParallelFor(threads_, program_.kept_tiles, [&](int64_t begin, int64_t end, int) {
        Walk(args, {begin, end}, {0, program_.reduced_tiles}, finish);
      });
      return;
    }

    const auto partial = [&](int part, size_t result) {
      return reinterpret_cast<double*>(args.scratch) + (result * threads_ + part) * outputs_;
    };
    ParallelFor(threads_, program_.reduced_tiles, [&](int64_t begin, int64_t end, int part) {
      Walk(args, {0, program_.kept_tiles}, {begin, end},
           [&](size_t result, int64_t offset, double* totals, int64_t count) {
             std::copy_n(totals, count, partial(part, result) + offset);
           });
    });
    double totals[kRoom];
    for (int64_t kept = 0; kept < program_.kept_tiles && !IsCancelled(); ++kept) {
      const Cursor cursor(program_, kept * program_.reduced_tiles);
      const int64_t offset = cursor.offset(program_.output());
      const int64_t count = program_.ElementsOf(program_.output(), cursor.rows());
      for (size_t i = 0; i < program_.results(); ++i) {
        Fill(totals, count, Kind::kIdentity);
        for (int part = 0; part < threads_; ++part)
          JoinInto<Kind>(totals, partial(part, i) + offset, count);
        finish(i, offset, totals, count);
      }
    }
  }

 private:
  using V = Vector<Real>;
  static constexpr int64_t kRoom = Machine<Real>::kRoom;
  static constexpr int64_t kBlockTiles = 32;
  static constexpr int64_t kBlocksPerPoll = 32;

  struct Range {
    int64_t begin;
    int64_t end;
  };

  // Calls `emit(result, offset, totals, count)` for each kept tile.
  void Walk(const KernelArgs& args, Range kept, Range reduced,
            absl::FunctionRef<void(size_t, int64_t, double*, int64_t)> emit) const {
    Machine<Real> machine(program_, args.inputs.data());
    alignas(kCacheLine) Real blocks[kMaxFormulaResults][kRoom];
    alignas(kCacheLine) double totals[kMaxFormulaResults][kRoom];
    const size_t results = program_.results();
    int64_t block_count = 0;
    for (int64_t number = kept.begin; number < kept.end; ++number) {
      Cursor cursor(program_, number * program_.reduced_tiles + reduced.begin);
      const int64_t offset = cursor.offset(program_.output());
      const int64_t count = program_.ElementsOf(program_.output(), cursor.rows());
      for (size_t i = 0; i < results; ++i) Fill(totals[i], count, Kind::kIdentity);

      for (int64_t left = reduced.end - reduced.begin; left > 0; left -= kBlockTiles) {
        if (++block_count % kBlocksPerPoll == 0 && IsCancelled()) return;
        int64_t filled = 0;  // rows
        for (int64_t tile = std::min(left, kBlockTiles); tile > 0; --tile, cursor.Next()) {
          machine.Seek(cursor);
          Accumulate(machine, blocks, filled * program_.row_elements,
                     cursor.rows() * program_.row_elements);
          filled = std::max(filled, cursor.rows());
        }
        for (size_t i = 0; i < results; ++i) Fold(blocks[i], filled, totals[i]);
      }
      for (size_t i = 0; i < results; ++i) emit(i, offset, totals[i], count);
    }
  }

  // Joins a tile of `count` elements to blocks that hold `filled` so far.
  void Accumulate(Machine<Real>& machine, Real (*blocks)[kRoom], int64_t filled,
                  int64_t count) const {
    constexpr int64_t kPass = Machine<Real>::kPass;
    // The last pass runs past a short tile, over elements that must be kept.
    const bool overruns = count < filled;
    Real kept[kMaxFormulaResults][kPass];
    for (size_t i = 0; i < program_.results(); ++i) {
      if (overruns) std::copy_n(blocks[i] + count, kPass, kept[i]);
      if (filled > 0) Fill<Real>(blocks[i] + filled, count - filled, Kind::kIdentity);
      machine.Direct(i, filled > 0 ? Kind::kOpcode : Opcode::kStore, blocks[i]);
    }
    machine.Run(count);
    for (size_t i = 0; overruns && i < program_.results(); ++i)
      std::copy_n(kept[i], kPass, blocks[i] + count);
  }

  void Fold(const Real* block, int64_t rows, double* totals) const {
    const bool keeps_runs = program_.tile.back().strides[program_.output()] != 0;
    ForEachRun(program_.tile, rows, program_.output(),
               [=](int64_t position, int64_t offset, int64_t count) HWY_ATTR {
                 const Real* run = block + position;
                 if (keeps_runs) return JoinInto<Kind>(totals + offset, run, count);
                 int64_t i = (count - 1) / kLanes<Real> * kLanes<Real>;
                 V joined = LoadOrIdentity<Kind>(run + i, count - i);
                 const auto at = [&](int64_t back)
                                     HWY_ATTR { return LoadWide(run + i - back * kLanes<Real>); };
                 for (; i >= 4 * kLanes<Real>; i -= 4 * kLanes<Real>) {
                   joined = Kind::Join(
                       joined, Kind::Join(Kind::Join(at(1), at(2)), Kind::Join(at(3), at(4))));
                 }
                 for (; i > 0; i -= kLanes<Real>) joined = Kind::Join(joined, at(1));
                 const double total = Kind::JoinLanes(joined);
                 JoinInto<Kind>(totals + offset, &total, 1);
               });
  }

  Program program_;
  double divisor_;
  int threads_;
  int64_t outputs_;  // or a few more
  bool shares_reduced_;
};

template <typename Real, typename Kind>
Kernel ReduceKernelAs(Program program, double divisor, int threads) {
  return KernelOf("reduce", Reducer<Real, Kind>(std::move(program), divisor, threads));
}

Kernel ReduceKernel(Program program, const Reduce& reduce, int threads) {
  const bool wide = program.working_type == DType::kF64;
  if (reduce.kind == Reduce::Kind::kMax) {
    return (wide ? ReduceKernelAs<double, Largest>
                 : ReduceKernelAs<float, Largest>)(std::move(program), 1, threads);
  }
  return (wide ? ReduceKernelAs<double, Sum> : ReduceKernelAs<float, Sum>)(std::move(program),
                                                                           reduce.divisor, threads);
}

}  // namespace
}  // namespace opwire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace opwire::cpu {

HWY_EXPORT(ReduceKernel);

bool BindReduce(Binder& binder, const Node& node) {
  const auto* reduce = node.As<Reduce>();
  if (reduce == nullptr) return false;
  binder.AddStep(HWY_DYNAMIC_DISPATCH(ReduceKernel)(Program(binder.graph(), node), *reduce,
                                                    binder.ThreadsFor(node)),
                 node);
  return true;
}

}  // namespace opwire::cpu
#endif
