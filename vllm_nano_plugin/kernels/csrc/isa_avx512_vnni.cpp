// The 512-bit byte dot product of Cascade Lake, Zen 4 and later.
#include <immintrin.h>

#include "nano.h"

NANO_TARGET("avx2,f16c,avx512f,avx512bw,avx512vl,avx512dq,avx512vnni")
namespace nano {
namespace {

struct Isa {
  using Vector = int32_t __attribute__((vector_size(64), may_alias));
  using Bytes = uint32_t __attribute__((vector_size(64), may_alias));
  static constexpr int kTileTokens = 6;
  static constexpr int vectors(int) { return 4; }
  static constexpr int bias(int bits) { return zero_point(bits); }

  template <int Bits>
  static Vector dot(Vector sums, Vector stored, Vector codes) {
    // With the intrinsic, GCC copies every accumulator on every step.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(stored), "v"(codes));
    return sums;
  }
};

#include "floats.h"
#include "encode.h"
#include "multiply.h"
#include "mix.h"

}  // namespace

const Routines kAvx512VnniRoutines = {encode, multiply, mix};

}  // namespace nano
NANO_TARGET_END
