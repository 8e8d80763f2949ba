#include <array>

#include "gtest/gtest.h"
#include "kernels/portable/philox.h"
#include "tests/kernels/harness.h"

namespace opwire {
namespace {

// The known answers for Philox4x32-10 that Random123 publishes.
TEST(Philox, GivesThePublishedWords) {
  using Words = std::array<uint32_t, 4>;
  const auto generate = [](uint64_t seed, uint64_t offset, uint64_t block_index) {
    return std::to_array(portable::RandomBlock({seed, offset}, block_index).words);
  };
  EXPECT_EQ(generate(0, 0, 0), (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(generate(UINT64_MAX, UINT64_MAX, UINT64_MAX),
            (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(generate(0x299f31d0a4093822, 0x0370734413198a2e, 0x85a308d3243f6a88),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

TEST(Philox, TheVectorKernelDrawsThePortableNumbers) {
  const Graph graph = MakeGraph([](Builder& b) {
    const Value state = b.Input({DType::kI64, {2}});
    // Its blocks' indices pass 2^32.
    const Random random{.start = (int64_t{1} << 34) - 1001, .threshold = 0.3};
    return Values{b.Emit(random, {state}, {DType::kF32, {7001}}),
                  b.Emit(random, {state}, {DType::kBool, {7001}})};
  });
  EXPECT_TRUE(ExpectMatchesPortable(graph).contains("random"));
}

}  // namespace
}  // namespace opwire
