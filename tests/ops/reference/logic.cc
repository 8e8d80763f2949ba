// Comparisons, logical operations and selection.
#include "tests/ops/reference/tape.h"

namespace opwire::test::reference {
namespace {

Op MakePredicate(bool (*predicate)(double x, double y)) {
  return [=](const Inputs& inputs, const Attrs& attrs) -> Evaluation {
    Values z = Recorded([=](const Arrays& in, const Attrs&) {
                 return Tabulate(Broadcast(in[0].shape, in.back().shape), [&](const Shape& at) {
                   return predicate(in[0][at].value, in.back()[at].value) ? 1.0 : 0.0;
                 });
               })(inputs, attrs)
                   .outputs[0];
    z.dtype = DType::kBool;
    return {{z}};
  };
}

Array Where(const Arrays& in, const Attrs& /*attrs*/) {
  return Tabulate(Broadcast(in[0].shape, Broadcast(in[1].shape, in[2].shape)),
                  [&](const Shape& at) { return in[in[0][at].value != 0 ? 1 : 2][at]; });
}

const Registration kOps[] = {
    {{"equal"}, MakePredicate([](double x, double y) { return x == y; })},
    {{"not_equal"}, MakePredicate([](double x, double y) { return x != y; })},
    {{"less_than"}, MakePredicate([](double x, double y) { return x < y; })},
    {{"less_equal"}, MakePredicate([](double x, double y) { return x <= y; })},
    {{"greater_than"}, MakePredicate([](double x, double y) { return x > y; })},
    {{"greater_equal"}, MakePredicate([](double x, double y) { return x >= y; })},
    {{"logical_and"}, MakePredicate([](double x, double y) { return x != 0 && y != 0; })},
    {{"logical_or"}, MakePredicate([](double x, double y) { return x != 0 || y != 0; })},
    {{"logical_xor"}, MakePredicate([](double x, double y) { return (x != 0) != (y != 0); })},
    {{"logical_not"}, MakePredicate([](double x, double /*y*/) { return x == 0; })},
    {{"where"}, Recorded(Where)},
};

}  // namespace
}  // namespace opwire::test::reference
