// The one list of per-index functions, by which a PortableStream runs them. A function
// is a plain struct of arguments that can be called with an index.
#pragma once

#include <type_traits>

#include "kernels/portable/axis_functions.h"
#include "kernels/portable/formula_functions.h"
#include "kernels/portable/philox.h"
#include "kernels/portable/strided_functions.h"
#include "kernels/portable/window_functions.h"

namespace opwire::portable {

template <typename... Members>
struct FunctionList {
  template <typename Wanted>
  static constexpr int NumberOf() {
    static_assert((std::is_same_v<Wanted, Members> || ...), "add the function to the list");
    int number = 0;
    static_cast<void>(((!std::is_same_v<Wanted, Members> && ++number > 0) && ...));
    return number;
  }

  // Calls `visit` with `arguments` as the function with that number.
  template <typename Visitor>
  static void Visit(int number, const void* arguments, const Visitor& visit) {
    ((number == NumberOf<Members>() ? visit(*static_cast<const Members*>(arguments)) : void()),
     ...);
  }
};

template <typename... Reals>
using FunctionsIn =
    FunctionList<CopyFunction, IotaFunction, MapFunction<Reals>..., ReduceFunction<Reals>...,
                 MatMulFunction<Reals>..., ResampleFunction<Reals>..., ConvFunction<Reals>...,
                 ConvGradFilterFunction<Reals>..., MaxPoolFunction<Reals>...,
                 MaxPoolGradFunction<Reals>..., AvgPoolFunction<Reals, false>...,
                 AvgPoolFunction<Reals, true>..., MapFunction<int64_t>, GatherFunction,
                 ScatterFunction<double>, ScatterFunction<int64_t>, ScanFunction<double>,
                 ScanFunction<int64_t>, MergeFunction, RandomFunction>;

using Functions = FunctionsIn<float, double>;

}  // namespace opwire::portable
