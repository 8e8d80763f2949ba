// How PixelSums keeps long sums accurate: a few pixels at a time are added up in f32, and then
// moved into totals in f64. Moments sums deviations from a pivot, which follows the mean so far.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "kernels/cpu/formula/pixelwise.h"
#include "kernels/cpu/parallel.h"

namespace opwire::cpu {
namespace {

constexpr int64_t kMaxBlockPixels = 256;
// The first pivot is a single pixel, and may be far from the mean.
constexpr int64_t kFirstBlockPixels = 8;

int64_t RowLength(int64_t channels) { return RoundUp(channels, kCacheLine / sizeof(float)); }

float FiniteOrZero(float test, double value) {
  return std::isfinite(test) ? static_cast<float>(value) : 0;
}

// A view of one worker's memory, which starts as zeros.
class Tally {
 public:
  static size_t Bytes(int64_t channels) {
    return kCacheLine + RowLength(channels) * (2 * sizeof(double) + 3 * sizeof(float));
  }

  Tally(std::byte* tallies, int64_t worker, int64_t channels)
      : channels_(channels),
        counts_(reinterpret_cast<Counts*>(tallies + worker * Bytes(channels))),
        first_(reinterpret_cast<double*>(counts_ + 1)),
        second_(first_ + RowLength(channels)),
        block_(reinterpret_cast<float*>(second_ + RowLength(channels))),
        pivots_(block_ + 2 * RowLength(channels)) {}

  void Add(const PixelSums& sums, PixelOperands operands, Pixels pixels, bool cached) {
    if (sums.is_moments) {
      if (counts_->total + counts_->block == 0 && pixels.count > 0) {
        const float* x = operands[kX] + pixels.first * channels_;
        for (int64_t c = 0; c < channels_; ++c) pivots_[c] = FiniteOrZero(x[c], x[c]);
      }
      operands[kPivot] = pivots_;
    }
    while (pixels.count > 0) {
      const int64_t room = sums.is_moments
                               ? std::clamp(8 * counts_->total, kFirstBlockPixels, kMaxBlockPixels)
                               : kMaxBlockPixels;
      const int64_t count = std::min(pixels.count, room - counts_->block);
      sums.routine(operands, channels_, {pixels.first, count}, block_, cached);
      pixels = {pixels.first + count, pixels.count - count};
      counts_->block += count;
      if (counts_->block < room) continue;
      const int64_t earlier = counts_->total;
      EndBlock();
      // Each time that the count passes a power of two.
      if (sums.is_moments && (earlier ^ counts_->total) > earlier) MovePivotsToMeans();
    }
  }

  void EndBlock() {
    const float* second_block = block_ + RowLength(channels_);
    for (int64_t c = 0; c < channels_; ++c) {
      first_[c] += block_[c];
      second_[c] += second_block[c];
    }
    std::fill_n(block_, 2 * RowLength(channels_), 0);
    counts_->total += std::exchange(counts_->block, 0);
  }

  // Both blocks must have ended.
  void Absorb(Tally& other) {
    for (int64_t c = 0; c < channels_; ++c) {
      other.MovePivot(c, pivots_[c]);
      first_[c] += other.first_[c];
      second_[c] += other.second_[c];
    }
    counts_->total += other.counts_->total;
  }

  void WriteSums(double divisor, float* first, float* second) const {
    for (int64_t c = 0; c < channels_; ++c) {
      first[c] = static_cast<float>(first_[c] / divisor);
      second[c] = static_cast<float>(second_[c] / divisor);
    }
  }

  void WriteMoments(float* pivots, float* offsets, float* variances) const {
    const auto count = static_cast<double>(counts_->total);
    for (int64_t c = 0; c < channels_; ++c) {
      const double mean = first_[c] / count;
      pivots[c] = static_cast<float>(pivots_[c] + mean);
      offsets[c] = FiniteOrZero(pivots[c], static_cast<double>(pivots_[c]) - pivots[c] + mean);
      const double variance = second_[c] / count - mean * mean;
      variances[c] = variance < 0 ? 0 : static_cast<float>(variance);
    }
  }

 private:
  struct alignas(kCacheLine) Counts {
    int64_t total;
    int64_t block;
  };

  void MovePivot(int64_t c, float pivot) {
    const double shift = static_cast<double>(pivot) - std::exchange(pivots_[c], pivot);
    if (shift == 0) return;
    const double moved = static_cast<double>(counts_->total) * shift;
    second_[c] += shift * (moved - 2 * first_[c]);
    first_[c] -= moved;
  }

  void MovePivotsToMeans() {
    const double share = 1 / static_cast<double>(counts_->total);
    for (int64_t c = 0; c < channels_; ++c) {
      const auto mean = static_cast<float>(pivots_[c] + first_[c] * share);
      if (std::isfinite(mean)) MovePivot(c, mean);
    }
  }

  int64_t channels_;
  Counts* counts_;
  double* first_;
  double* second_;
  float* block_;
  float* pivots_;
};

}  // namespace

size_t PixelSums::tally_bytes() const { return Tally::Bytes(channels); }

void PixelSums::Clear(std::byte* tallies, int64_t workers) const {
  std::memset(tallies, 0, workers * tally_bytes());
}

void PixelSums::Add(PixelOperands operands, Pixels pixels, const Written& written,
                    std::byte* tallies, int64_t worker) const {
  for (const Role role : {kX, kDy}) {
    const float*& operand = operands[role];
    if (operand == nullptr) continue;
    operand = written.copy != nullptr && operand == written.tensor
                  ? reinterpret_cast<const float*>(written.copy)
                  : operand + pixels.first * channels;
  }
  Tally(tallies, worker, channels)
      .Add(*this, operands, {0, pixels.count}, written.tensor != nullptr);
}

void PixelSums::Finish(std::byte* tallies, int64_t workers, absl::Span<void* const> results) const {
  Tally whole(tallies, 0, channels);
  whole.EndBlock();
  for (int64_t worker = 1; worker < workers; ++worker) {
    Tally part(tallies, worker, channels);
    part.EndBlock();
    whole.Absorb(part);
  }
  const auto result = [&](size_t index) { return static_cast<float*>(results[index]); };
  is_moments ? whole.WriteMoments(result(0), result(1), result(2))
             : whole.WriteSums(divisor, result(0), result(1));
}

}  // namespace opwire::cpu
