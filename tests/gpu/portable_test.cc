// The index arithmetic of the portable kernels, at sizes that no test could allocate.
#include <gtest/gtest.h>

#include <cstdint>
#include <random>
#include <utility>
#include <vector>

#include "kernels/portable/binding.h"

namespace opwire::portable {
namespace {

TEST(DividerTest, IsExactUpTo63Bits) {
  std::mt19937_64 random(1);  // NOLINT(bugprone-random-generator-seed): repeatable.
  const auto draw = [&] { return static_cast<int64_t>(random() >> (1 + random() % 63)); };
  for (int i = 0; i < 100000; ++i) {
    const int64_t divisor = i < 63 ? int64_t{1} << i : std::max<int64_t>(draw(), 1);
    const int64_t multiple = draw() / divisor * divisor;
    for (const int64_t number : {draw(), multiple, std::max<int64_t>(multiple - 1, 0), INT64_MAX}) {
      ASSERT_EQ(Divider(divisor).Floor(number), number / divisor) << number << " / " << divisor;
    }
  }
}

TEST(LatticeTest, ReachesTheLastOfATrillionElements) {
  const Shape sizes = {1001, 1 << 20, 1023};
  const LatticePlan plan = PlanLattice(sizes, {StridesOf(sizes), Shape{0, 1, 0}}, 4);
  int64_t last = 0;
  for (const int64_t index : {plan.points - 1, plan.points - 1 - 3 * sizes[1] * sizes[2]}) {
    const Point point = plan.lattice.Locate<4>(index);
    EXPECT_EQ(plan.lattice.Offset(point, plan.layouts[1]), sizes[1] - 1);
    last = std::max(last, plan.lattice.Offset(point, plan.layouts[0]) +
                              (point.lanes - 1) * plan.layouts[0].lane_stride);
  }
  EXPECT_EQ(last, ElementCount(sizes) - 1);
}

using Pairs = std::vector<std::pair<int64_t, int64_t>>;  // of a position and a tap

Pairs Members(const portable::Run& run) {
  Pairs members;
  for (int64_t at = run.first, tap = run.tap; at < run.end; at += run.step, tap += run.tap_step) {
    members.emplace_back(at, tap);
  }
  return members;
}

void ExpectOnlyRealCells(const WindowAxis& axis) {
  const AxisWalk walk = WalkAlong(axis, /*adaptive=*/false);
  std::vector<Pairs> windows_over(axis.in);
  for (int64_t window = 0; window < axis.out; ++window) {
    Pairs cells;
    for (int64_t cell = 0; cell < axis.in; ++cell) {
      const int64_t distance = cell + axis.pad_begin - window * axis.stride;
      const int64_t tap = distance / axis.dilation;
      if (distance < 0 || distance % axis.dilation != 0 || tap >= axis.kernel) continue;
      cells.emplace_back(cell, tap);
      windows_over[cell].emplace_back(window, tap);
    }
    ASSERT_EQ(Members(walk.CellsOf(window)), cells);
    ASSERT_EQ(walk.Averaged(window, /*exclusive=*/true), cells.size());
  }
  for (int64_t cell = 0; cell < axis.in; ++cell) {
    ASSERT_EQ(Members(walk.WindowsOver(cell)), windows_over[cell]);
  }
}

TEST(AxisWalkTest, FindsTheRealCellsOfAnyWindow) {
  std::mt19937_64 random(2);  // NOLINT(bugprone-random-generator-seed): repeatable.
  for (int i = 0; i < 20000 && !HasFailure(); ++i) {
    const auto draw = [&](int64_t most) { return static_cast<int64_t>(1 + random() % most); };
    const auto field = [&] { return draw(draw(5) == 1 ? INT32_MAX : 12); };
    WindowAxis axis{draw(30), draw(20), field(), field(), field(), field() - 1};
    if (i % 2 == 0) {
      // Makes sure that some tap lands on a real cell, however large the steps are.
      axis.pad_begin = (draw(axis.out) - 1) * axis.stride + (draw(3) - 1) * axis.dilation;
    }
    SCOPED_TRACE(i);
    ExpectOnlyRealCells(axis);
  }
}

}  // namespace
}  // namespace opwire::portable
