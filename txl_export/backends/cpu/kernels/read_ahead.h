// Prefetches a list of regions in the order in which they will be read, and nothing between them.
#pragma once

#include "kernels.h"
#include "simd.h"

namespace txl {
namespace {

// Into the L2 cache. Into L1, a one-token step takes a fifth longer on Zen 4.
TXL_INLINE void prefetch_line(uintptr_t address, bool non_temporal = false) {
  const void* line = reinterpret_cast<const void*>(address);
  non_temporal ? __builtin_prefetch(line, 0, 0) : __builtin_prefetch(line, 0, 2);
}

// It goes through four pages side by side, which a Skylake core reads a tenth faster than one.
class ReadAhead {
 public:
  // Each stream's keys and values: the newest, and the rest before and after the ring wraps.
  static constexpr int kMostRegions = 6 * kStreamsAtOnce;
  static constexpr int kMostStep = 4 * 64;

  void add(const char* start, size_t bytes) {
    if (bytes) regions_[count_++] = {uintptr_t(start), bytes};
  }

  // Moves on by up to kMostStep bytes.
  TXL_INLINE void step(int bytes) {
    if (done_ >= quarter_) {
      if (next_ == count_) return;
      Region& region = regions_[next_];
      const size_t piece = least(region.bytes, kPiece);
      at_ = region.start, quarter_ = piece / 4, done_ = 0;
      region.start += piece, region.bytes -= piece;
      next_ += !region.bytes;
    }
    TXL_UNROLL for (int i = 0; i < 4; ++i) prefetch_line(at_ + done_ + i * quarter_);
    done_ += bytes / 4;
  }

  void get_ahead_by(int bytes) {
    for (; bytes > 0 && (done_ < quarter_ || next_ < count_); bytes -= kMostStep) step(kMostStep);
  }

 private:
  static constexpr size_t kPiece = 4 * 4096;
  struct Region {
    uintptr_t start;
    size_t bytes;
  };

  Region regions_[kMostRegions];
  int count_ = 0, next_ = 0;
  uintptr_t at_ = 0, quarter_ = 0, done_ = 0;  // of the current piece
};

}  // namespace
}  // namespace txl
