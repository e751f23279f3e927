// AVX512 without VNNI, as on Skylake servers: the sign trick of isa_avx2.cpp, with masks for vpsignb.
#include <immintrin.h>

#include "nano.h"

NANO_TARGET("avx2,f16c,avx512f,avx512bw,avx512vl,avx512dq")
namespace nano {
namespace {

struct Isa {
  using Vector = int32_t __attribute__((vector_size(64), may_alias));
  using Bytes = uint32_t __attribute__((vector_size(64), may_alias));
  static constexpr int kTileTokens = 5;
  static constexpr int vectors(int) { return 4; }
  static constexpr int bias(int bits) { return bits == 8 ? 0 : zero_point(bits); }

  template <int Bits>
  static Vector dot(Vector sums, Vector stored, Vector codes) {
    __m512i w = __m512i(stored), x = __m512i(codes);
    if constexpr (Bits == 8) {
      w = _mm512_xor_si512(w, _mm512_set1_epi8(-128));
      x = _mm512_mask_sub_epi8(x, _mm512_movepi8_mask(w), _mm512_setzero_si512(), x);
      w = _mm512_abs_epi8(w);
    }
    sums += Vector(_mm512_madd_epi16(_mm512_maddubs_epi16(w, x), _mm512_set1_epi16(1)));
    asm("" : "+v"(sums));  // keeps the compiler from reordering the additions, which spills registers
    return sums;
  }
};

#include "floats.h"
#include "encode.h"
#include "multiply.h"
#include "mix.h"

}  // namespace

const Routines kAvx512Routines = {encode, multiply, mix};

}  // namespace nano
NANO_TARGET_END
