#include "kernels/ops/window.h"

#include <algorithm>
#include <string>

#include "absl/strings/match.h"

namespace opwire {
namespace {

enum class Algorithm : uint8_t { kExplicit, kValid, kSame };

// A begin and an end for each spatial axis, from any form of `paddings` that holds numbers.
Ints PaddingPairs(const Attr& attr, const Window& window) {
  const size_t rank = window.rank;
  Ints list;
  if (const auto* nested = std::get_if<std::vector<Ints>>(&attr.value)) {
    if (attr.name == "padding_size" || nested->size() < rank) return {};
    for (const Ints& pair : *nested) {
      if (pair.size() != 2) return {};
      list.insert(list.end(), pair.begin(), pair.end());
    }
  } else if (const auto* flat = std::get_if<Ints>(&attr.value)) {
    list = *flat;
  } else if (const auto* number = std::get_if<int64_t>(&attr.value)) {
    list = {*number};
  }

  Ints pairs;
  const bool begins_first = attr.name == "padding_size" && list.size() == 2 * rank;
  if (list.size() == 1 || list.size() == rank || begins_first) {
    for (size_t axis = 0; axis < rank; ++axis) {
      pairs.push_back(list[axis % list.size()]);
      pairs.push_back(list[(axis + rank) % list.size()]);
    }
    return pairs;
  }
  if (attr.name == "padding_size") return {};
  if (list.size() == 2 * (rank + 2)) {
    const auto channel = window.channel_last ? list.end() - 2 : list.begin() + 2;
    if (list[0] != 0 || list[1] != 0 || channel[0] != 0 || channel[1] != 0) return {};
    list.erase(channel, channel + 2);
    list.erase(list.begin(), list.begin() + 2);
  }
  return list;
}

// Sets the explicit padding, unless `paddings` holds a word.
Algorithm ReadPaddings(const AttrReader& attrs, Window& window) {
  const Attr* attr = attrs.Find("paddings");
  if (attr == nullptr) return Algorithm::kExplicit;
  if (const auto* word = std::get_if<std::string>(&attr->value)) {
    if (absl::EqualsIgnoreCase(*word, "SAME")) return Algorithm::kSame;
    if (absl::EqualsIgnoreCase(*word, "VALID")) return Algorithm::kValid;
  }
  const Ints pairs = PaddingPairs(*attr, window);
  const int rank = window.rank;
  if (pairs.size() != 2 * static_cast<size_t>(rank) ||
      std::ranges::any_of(pairs, [](int64_t pad) { return pad < 0 || pad > INT32_MAX; })) {
    const std::string forms =
        attr->name == "padding_size"
            ? absl::StrCat(rank, " begins and then ", rank, " ends")
            : absl::StrCat(rank, " (begin, end) pairs, ", rank + 2,
                           " pairs with zeros for batch and channel, SAME or VALID");
    attrs.Reject("paddings", absl::StrCat("numbers from 0 to ", INT32_MAX, ": one, ", rank,
                                          " (one for each axis), or ", forms));
  }
  auto next = pairs.begin();
  for (WindowAxis& axis : AxesOf(window)) {
    axis.pad_begin = *next++;
    axis.pad_end = *next++;
  }
  return Algorithm::kExplicit;
}

}  // namespace

AttrDef DataFormatAttr() {
  return {"data_format",
          "channel first (the default): NCHW, NCW, NCL, NCDHW or AnyLayout; channel last: NHWC, "
          "NWC, NLC or NDHWC",
          {"data_layout"}};
}

bool IsChannelLast(const AttrReader& attrs) {
  constexpr size_t kChannelFirstNames = 5;
  return attrs.Word("data_format", {"NCHW", "NCW", "NCL", "NCDHW", "AnyLayout", "NHWC", "NWC",
                                    "NLC", "NDHWC"}) >= kChannelFirstNames;
}

std::vector<AttrDef> WindowAttrs(const std::vector<AttrDef>& more) {
  std::vector<AttrDef> defs = {
      {"strides", "one number, or one for each axis; default 1", {"stride", "stride_size"}},
      {"paddings",
       "one number, one for each axis, a (begin, end) pair for each axis or dimension, SAME or "
       "VALID; default 0. As padding_size: all the begins, then all the ends",
       {"padding", "padding_size"}},
      {"padding_algorithm", "EXPLICIT (the default), VALID or SAME; SAME resets dilations to 1"},
      {"dilations", "one number, or one for each axis; default 1", {"dilation"}},
      DataFormatAttr()};
  defs.insert(defs.end(), more.begin(), more.end());
  return defs;
}

absl::Span<WindowAxis> AxesOf(Window& window) {
  return absl::MakeSpan(window.axes).last(window.rank);
}

Window WindowOver(const OpCall& call, int rank) {
  Window window{.rank = rank, .channel_last = IsChannelLast(call.attrs)};
  const Shape& shape = call.inputs[0].shape;
  if (shape.size() != rank + 2) {
    call.RejectInput(0, "rank ", rank + 2, ": batch, channels and ", rank, " spatial ",
                     rank == 1 ? "axis" : "axes");
  }
  window.batch = shape[0];
  window.channels = window.channel_last ? shape.back() : shape[1];
  const auto* size = shape.begin() + (window.channel_last ? 1 : 2);
  for (WindowAxis& axis : AxesOf(window)) axis.in = *size++;
  if (window.InPlane() == 0) call.RejectInput(0, "spatial sizes of at least 1");
  return window;
}

void ReadSteps(const AttrReader& attrs, absl::Span<const int64_t> kernel, Window& window) {
  const Ints strides = attrs.PerAxis("strides", 1, window.rank);
  const Ints dilations = attrs.PerAxis("dilations", 1, window.rank);
  const Algorithm from_paddings = ReadPaddings(attrs, window);
  auto algorithm =
      static_cast<Algorithm>(attrs.Word("padding_algorithm", {"EXPLICIT", "VALID", "SAME"}));
  if (algorithm == Algorithm::kExplicit) algorithm = from_paddings;

  for (int i = 0; i < window.rank; ++i) {
    WindowAxis& axis = AxesOf(window)[i];
    axis.kernel = kernel[i];
    axis.stride = strides[i];
    axis.dilation = algorithm == Algorithm::kSame || kernel[i] == 1 ? 1 : dilations[i];
    if (algorithm == Algorithm::kExplicit) continue;
    const int64_t last_start = (axis.in - 1) / axis.stride * axis.stride;
    const int64_t padding = algorithm == Algorithm::kSame
                                ? std::max<int64_t>(last_start + axis.kernel - axis.in, 0)
                                : 0;
    axis.pad_begin = padding / 2;
    axis.pad_end = padding - axis.pad_begin;
  }
}

bool FitOutput(Window& window, bool round_up) {
  for (WindowAxis& axis : AxesOf(window)) {
    const int64_t padded = axis.in + axis.pad_begin + axis.pad_end;
    const int64_t room =
        padded - (axis.dilation * (axis.kernel - 1) + 1) + (round_up ? axis.stride - 1 : 0);
    if (room < 0) return false;
    // No window starts past the padded input.
    axis.out = std::min(room, padded - 1) / axis.stride + 1;
  }
  return true;
}

Shape ShapeOf(const Window& window, int64_t channels, int64_t WindowAxis::* size) {
  Shape shape = {window.batch};
  for (const WindowAxis& axis : absl::MakeSpan(window.axes).last(window.rank)) {
    shape.push_back(axis.*size);
  }
  shape.insert(window.channel_last ? shape.end() : shape.begin() + 1, channels);
  return shape;
}

Shape PerChannel(int rank, int64_t channels, bool channel_last) {
  Shape shape(rank, 1);
  shape[channel_last ? rank - 1 : 1] = channels;
  return shape;
}

}  // namespace opwire
