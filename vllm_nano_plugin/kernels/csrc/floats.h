// Float conversions and functions that vectorise. Included once for each instruction set.

template <class To, class From>
inline To bits_as(From value) {
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

#if defined(__x86_64__)
inline void widen_halves(const uint16_t* halves, int64_t count, float* __restrict out) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8)
    _mm256_storeu_ps(out + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves + i))));
  for (; i < count; i++) out[i] = _cvtsh_ss(halves[i]);
}

inline void narrow_to_halves(const float* __restrict values, int64_t count, uint16_t* halves) {
  int64_t i = 0;
  for (; i + 8 <= count; i += 8)
    _mm_storeu_si128(reinterpret_cast<__m128i*>(halves + i), _mm256_cvtps_ph(_mm256_loadu_ps(values + i), 0));
  for (; i < count; i++) halves[i] = _cvtss_sh(values[i], 0);
}
#else
inline void widen_halves(const uint16_t* halves, int64_t count, float* __restrict out) {
  for (int64_t i = 0; i < count; i++) out[i] = bits_as<__fp16>(halves[i]);
}

inline void narrow_to_halves(const float* __restrict values, int64_t count, uint16_t* halves) {
  for (int64_t i = 0; i < count; i++) halves[i] = bits_as<uint16_t>(static_cast<__fp16>(values[i]));
}
#endif

inline void load_floats(const char* source, Dtype dtype, int64_t count, float* __restrict out) {
  const auto* halves = reinterpret_cast<const uint16_t*>(source);
  if (dtype == kFloat32) {
    memcpy(out, source, count * sizeof(float));
  } else if (dtype == kBFloat16) {
    for (int64_t i = 0; i < count; i++) out[i] = bits_as<float>(uint32_t{halves[i]} << 16);
  } else {
    widen_halves(halves, count, out);
  }
}

// Rounds to nearest, ties to even.
NANO_INLINE void store_floats(const float* __restrict values, int64_t count, Dtype dtype, char* target) {
  auto* halves = reinterpret_cast<uint16_t*>(target);
  if (dtype == kFloat32) {
    memcpy(target, values, count * sizeof(float));
  } else if (dtype == kBFloat16) {
    for (int64_t i = 0; i < count; i++) {
      const uint32_t bits = bits_as<uint32_t>(values[i]);
      halves[i] = (values[i] == values[i] ? bits + 0x7FFF + (bits >> 16 & 1) : 0x7FC00000) >> 16;
    }
  } else {
    narrow_to_halves(values, count, halves);
  }
}

inline float clamp(float value, float least, float most) {
  value = value > least ? value : least;
  return value < most ? value : most;
}

// exp(x) = 2^n * exp(r) with |r| <= ln(2) / 2, where the Taylor series to r^6 is good to 2e-7.
inline float exponential(float x) {
  x = clamp(x, -87.0f, 87.0f);
  const float n = __builtin_rintf(x * 1.44269504f);
  const float r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact
  const float tail = 1.0f / 6 + r * (1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720)));
  return (1 + r * (1 + r * (0.5f + r * tail))) * bits_as<float>((static_cast<int32_t>(n) + 127) << 23);
}

// Abramowitz and Stegun's 26.2.17, good to 1e-7.
inline float normal_cdf(float x) {
  const float t = 1 / (1 + 0.2316419f * __builtin_fabsf(x));
  const float series = t * (0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f))));
  const float tail = 0.398942280f * exponential(-0.5f * x * x) * series;
  return x < 0 ? tail : 1 - tail;
}
