// AVX2 has no exact byte dot product: vpmaddubsw saturates when it adds two full-range products.
#include <immintrin.h>

#include "nano.h"

NANO_TARGET("avx2,f16c")
namespace nano {
namespace {

struct Isa {
  using Vector = int32_t __attribute__((vector_size(32), may_alias));
  using Bytes = uint32_t __attribute__((vector_size(32), may_alias));
  static constexpr int kTileTokens = 4;
  static constexpr int vectors(int tokens) { return tokens == 1 ? 8 : tokens == 2 ? 4 : 2; }
  static constexpr int bias(int bits) { return bits == 8 ? 0 : zero_point(bits); }

  template <int Bits>
  static Vector dot(Vector sums, Vector stored, Vector codes) {
    __m256i w = __m256i(stored), x = __m256i(codes);
    if constexpr (Bits == 8) {
      // With the sign moved to the code, a pair of products is at most 2 * 128 * 127, which fits.
      w = _mm256_xor_si256(w, _mm256_set1_epi8(-128));
      x = _mm256_sign_epi8(x, w);
      w = _mm256_abs_epi8(w);
    }
    sums += Vector(_mm256_madd_epi16(_mm256_maddubs_epi16(w, x), _mm256_set1_epi16(1)));
    asm("" : "+x"(sums));  // keeps the compiler from reordering the additions, which spills registers
    return sums;
  }
};

#include "floats.h"
#include "encode.h"
#include "multiply.h"
#include "mix.h"

}  // namespace

const Routines kAvx2Routines = {encode, multiply, mix};

}  // namespace nano
NANO_TARGET_END
