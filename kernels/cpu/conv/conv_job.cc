#include "kernels/cpu/conv/conv_job.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "kernels/core/memory.h"

namespace opwire::cpu {
namespace {

// Appends the values that are set, and returns where each went, or -1.
template <size_t kCount>
std::array<int, kCount> Append(const std::array<ValueId, kCount>& values, ValueIds& list) {
  std::array<int, kCount> places;
  for (size_t i = 0; i < kCount; ++i) {
    places[i] = values[i] == kNoValue ? -1 : static_cast<int>(list.size());
    if (values[i] != kNoValue) list.push_back(values[i]);
  }
  return places;
}

template <typename Pointer>
Pointer At(absl::Span<const Pointer> list, int place) {
  return place < 0 ? nullptr : list[place];
}

// Where a pass finds its operands among a step's inputs and outputs.
class PassPlaces {
 public:
  template <typename Pass>
  PassPlaces(const std::optional<Pass>& pass, Step& step) {
    ByRole<ValueId> ids;
    for (int role = 0; role < kRoleCount; ++role) {
      ids[role] = pass ? pass->inputs[role] : kNoValue;
      const auto* output = std::ranges::find(step.outputs, ids[role]);
      outputs_[role] =
          output == step.outputs.end() ? -1 : static_cast<int>(output - step.outputs.begin());
      if (outputs_[role] >= 0) ids[role] = kNoValue;
    }
    inputs_ = Append(ids, step.inputs);
  }

  PixelOperands In(const KernelArgs& args) const {
    PixelOperands operands;
    for (int role = 0; role < kRoleCount; ++role) {
      operands[role] = static_cast<const float*>(
          outputs_[role] >= 0 ? args.outputs[outputs_[role]] : At(args.inputs, inputs_[role]));
    }
    return operands;
  }

 private:
  ByRole<int> inputs_;
  ByRole<int> outputs_;
};

}  // namespace

std::string ConvJob::Name() const {
  std::vector<std::string> parts;
  if (x_maker || dy_maker) parts.emplace_back("map");
  if (wants_y()) parts.emplace_back("conv");
  if (wants_y() && epilogue.run) parts.emplace_back("map");
  if (wants_dx()) parts.emplace_back("conv_grad_input");
  if (wants_dfilter()) parts.emplace_back("conv_grad_filter");
  if (sums) parts.emplace_back(sums->is_moments ? "moments" : "reduce");
  return absl::StrJoin(parts, "+");
}

void AddConvStep(Binder& binder, const ConvJob& job, ConvKernel kernel) {
  Step step;
  const auto inputs = Append(
      std::array{(job.wants_y() || job.wants_dfilter()) && !job.x_maker ? job.x : kNoValue,
                 (job.wants_dx() || job.wants_dfilter()) && !job.dy_maker ? job.dy : kNoValue,
                 job.wants_y() ? job.bias : kNoValue, kernel.filter_for_y, kernel.filter_for_dx,
                 kernel.reads_plain_filter ? job.filter : kNoValue},
      step.inputs);
  const auto outputs = Append(std::array{job.y, job.dx, job.dfilter}, step.outputs);
  const PassPlaces x_maker(job.x_maker, step);
  const PassPlaces dy_maker(job.dy_maker, step);
  const PassPlaces sum_places(job.sums, step);
  const size_t own_outputs = step.outputs.size();
  const size_t tallies_offset = AlignUp(kernel.scratch_bytes);
  if (job.sums) {
    step.outputs.insert(step.outputs.end(), job.sums->outputs.begin(), job.sums->outputs.end());
    kernel.scratch_bytes = tallies_offset + job.threads * job.sums->tally_bytes();
  }
  const size_t own_inputs = step.inputs.size();
  if (job.wants_y()) {
    step.inputs.insert(step.inputs.end(), job.epilogue.inputs.begin(), job.epilogue.inputs.end());
  }
  auto run = [=, run = std::move(kernel.run), sums = job.sums,
              threads = job.threads](const KernelArgs& args) {
    std::byte* tallies = sums ? args.scratch + tallies_offset : nullptr;
    if (sums) sums->Clear(tallies, threads);
    run({.x = At(args.inputs, inputs[0]),
         .dy = At(args.inputs, inputs[1]),
         .bias = At(args.inputs, inputs[2]),
         .filter = At(args.inputs, inputs[5]),
         .filter_for_y = At(args.inputs, inputs[3]),
         .filter_for_dx = At(args.inputs, inputs[4]),
         .y = At(args.outputs, outputs[0]),
         .dx = At(args.outputs, outputs[1]),
         .dfilter = At(args.outputs, outputs[2]),
         .epilogue_inputs = args.inputs.data() + own_inputs,
         .scratch = args.scratch,
         .x_maker = x_maker.In(args),
         .dy_maker = dy_maker.In(args),
         .sums = sum_places.In(args),
         .tallies = tallies});
    if (sums) sums->Finish(tallies, threads, args.outputs.subspan(own_outputs));
  };
  step.kernel = {std::move(kernel.name), kernel.scratch_bytes, std::move(run)};
  binder.AddStep(std::move(step));
}

ValueId AddFilterStep(Binder& binder, const ConvJob& job, Kernel kernel, size_t bytes,
                      const std::string& layout) {
  const ValueId arranged = binder.AddValue({DType::kU8, {static_cast<int64_t>(bytes)}});
  std::string key = absl::StrCat(kernel.name, ":", NameOf(job.dtype), ":", layout);
  binder.AddStep({std::move(kernel), {job.filter}, {arranged}, std::move(key)});
  return arranged;
}

}  // namespace opwire::cpu
