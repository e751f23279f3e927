// Float rows to tokens (see nano.h). Included once for each instruction set.
// numerics/activations.py states the same arithmetic in torch.

inline void activate(Activation activation, float* __restrict row, const float* __restrict other, int64_t columns) {
  if (activation == kSiluGate) {
    for (int64_t i = 0; i < columns; i++) row[i] = row[i] / (1 + exponential(-row[i])) * other[i];
  } else if (activation == kGeluGate) {
    for (int64_t i = 0; i < columns; i++) row[i] = row[i] * normal_cdf(row[i]) * other[i];
  } else if (activation == kGeluTanhGate) {
    for (int64_t i = 0; i < columns; i++) {
      const float twice_angle = 1.59576912f * (row[i] + 0.044715f * row[i] * row[i] * row[i]);
      row[i] = row[i] / (1 + exponential(-twice_angle)) * other[i];  // (1 + tanh a) / 2 is the sigmoid of 2a
    }
  } else if (activation == kClampedGate) {  // gpt-oss's
    for (int64_t i = 0; i < columns; i++) {
      const float gate = row[i] > 7 ? 7 : row[i], up = other[i] > 7 ? 7 : other[i] < -7 ? -7 : other[i];
      row[i] = gate / (1 + exponential(-1.702f * gate)) * (up + 1);
    }
  } else if (activation == kReluSquared) {
    for (int64_t i = 0; i < columns; i++) row[i] = row[i] < 0 ? 0 : row[i] * row[i];
  }
}

// Takes sums and differences of neighbours. log2(size) such passes multiply a block by Sylvester's Hadamard matrix.
NANO_INLINE void butterflies(const float* __restrict in, float* __restrict out, int size = kRotationBlock) {
  const int half = size / 2;
  _Pragma("GCC unroll 1") for (int i = 0; i < half; i++) {
    out[i] = in[2 * i] + in[2 * i + 1];
    out[half + i] = in[2 * i] - in[2 * i + 1];
  }
}

inline void rotate(float* __restrict row, float* __restrict other, int64_t columns) {
  for (int pass = 0; pass < 6; pass += 2) {
    for (int64_t first = 0; first < columns; first += kRotationBlock) butterflies(row + first, other + first);
    for (int64_t first = 0; first < columns; first += kRotationBlock) butterflies(other + first, row + first);
  }
  for (int64_t i = 0; i < columns; i++) row[i] *= 0.125f;
}

inline void load_row(const EncodeJob& job, int64_t index, float* __restrict row, float* __restrict other) {
  const int64_t columns = job.matrix->columns, row_bytes = columns * size_of(job.dtype);
  const char* source = job.x + index * row_bytes * input_parts(job.activation);
  load_floats(source, job.dtype, columns, row);
  for (int64_t i = columns; i < job.matrix->padded_columns(); i++) row[i] = 0;
  if (input_parts(job.activation) == 2) load_floats(source + row_bytes, job.dtype, columns, other);
  activate(job.activation, row, other, columns);
  if (job.gamma) add_and_normalize(job, index, columns, row, other);
  if (job.matrix->rounding.rotates) rotate(row, other, columns);
}

// Magnitudes are compared as integers, which puts infinity and NaN above every finite value.
inline int32_t magnitude(float value) { return bits_as<int32_t>(value) & 0x7FFFFFFF; }
inline int32_t larger(int32_t a, int32_t b) { return a > b ? a : b; }

// The largest peak once `skipped` have been left out, found by bisection.
inline int32_t largest_after(const int32_t* peaks, int64_t count, int64_t skipped, int32_t largest) {
  int32_t low = 0, high = largest;
  while (low < high) {
    const int32_t middle = low + (high - low) / 2;
    int32_t above = 0;
    for (int64_t i = 0; i < count; i++) above += peaks[i] > middle;
    if (above > skipped) {
      low = middle + 1;
    } else {
      high = middle;
      if (above == skipped) break;
    }
  }
  int32_t result = 0;
  for (int64_t i = 0; i < count; i++) result = larger(result, peaks[i] & -(peaks[i] <= high));
  return result;
}

// NaN for a row that is not finite, so that the fault reaches the output as it would in float.
inline float choose_step(const float* row, int64_t padded, Rounding rounding, int32_t* __restrict peaks) {
  int32_t largest = 0;
  for (int64_t i = 0; i < padded; i++) largest = larger(largest, magnitude(row[i]));
  if (largest >= magnitude(__builtin_inff())) return __builtin_nanf("");
  if (rounding.static_step > 0) return rounding.static_step;

  const int64_t quads = padded / kQuad;
  int32_t narrow = rounding.wide_quads ? 0 : largest;
  if (0 < rounding.wide_quads && rounding.wide_quads < quads) {
    for (int64_t quad = 0; quad < quads; quad++) {
      const float* four = row + quad * kQuad;
      peaks[quad] = larger(larger(magnitude(four[0]), magnitude(four[1])), larger(magnitude(four[2]), magnitude(four[3])));
    }
    narrow = largest_after(peaks, quads, rounding.wide_quads, largest);
  }
  const float finest = clamp(bits_as<float>(largest) / kLargestCode, __FLT_MIN__, __FLT_MAX__);
  return clamp(bits_as<float>(narrow) / 127, finest, __FLT_MAX__);
}

// Adds the quads that are not zero to a list, and returns its new end.
inline Extra* append_quads(const int8_t* codes, int64_t padded, Extra* end) {
  for (int64_t first = 0; first < padded; first += kGroupColumns) {
    uint64_t halves[2];
    memcpy(halves, codes + first, sizeof halves);
    if (!(halves[0] | halves[1])) continue;
    NANO_UNROLL for (int64_t i = first; i < first + kGroupColumns; i += kQuad) {
      end->quad = i / kQuad;
      memcpy(&end->codes, codes + i, kQuad);
      end += end->codes != 0;
    }
  }
  return end;
}

// Without VNNI, two neighbouring products are added in 16 bits, which hold 255 * 128 at most.
// So where two codes add up to more than that, the second is moved to `moved`, for a list of extras.
inline void separate_large_pairs(int8_t* __restrict codes, int64_t padded, int8_t* __restrict moved) {
  using Pair = int16_t __attribute__((may_alias));
  for (int64_t i = 0; i < padded / 2; i++) {
    const int16_t both = reinterpret_cast<Pair*>(codes)[i];
    const int16_t sum = static_cast<int8_t>(both) + (both >> 8);
    const int16_t second = sum > 128 || sum < -128 ? both & 0xFF00 : 0;
    reinterpret_cast<Pair*>(moved)[i] = second;
    reinterpret_cast<Pair*>(codes)[i] = both ^ second;
  }
}

inline void round_row(const float* __restrict row, const Matrix& matrix, Token* token, int8_t* scratch) {
  const int64_t padded = matrix.padded_columns();
  const bool is_static = matrix.rounding.static_step > 0;
  const float least = is_static ? -128 : -kLargestCode, most = is_static ? 127 : kLargestCode;
  const float step = token->step, offset = matrix.rounding.static_offset;
  int8_t* __restrict low = token->dense(kLow, padded);
  int8_t* __restrict high = matrix.is_all_wide() ? token->dense(kHigh, padded) : scratch + padded;
  int32_t low_sum = 0, high_sum = 0;
  for (int64_t i = 0; i < padded; i++) {
    const float code = __builtin_rintf(clamp(row[i] / step + offset, least, most));
    const int32_t upper = static_cast<int32_t>(__builtin_rintf(code * (1.0f / kHighUnit)));
    const int32_t lower = static_cast<int32_t>(code) - upper * kHighUnit;
    low[i] = lower;
    high[i] = upper;
    low_sum += lower;
    high_sum += upper;
  }
  for (Term term : {kLow, kHigh}) {
    int8_t* codes = term == kLow ? low : high;
    Extra *first = token->extras(term, padded), *end = first;
    if constexpr (Isa::kAddsPairsIn16Bits) {
      separate_large_pairs(codes, padded, scratch);
      end = append_quads(scratch, padded, end);
    }
    if (term == kHigh && !matrix.is_all_wide()) end = append_quads(codes, padded, end);
    token->sum[term] = term == kLow ? low_sum : high_sum;
    token->extra_count[term] = end - first;
  }
}

void encode(const EncodeJob& job, Range tokens) {
  const int64_t padded = job.matrix->padded_columns();
  static thread_local std::vector<int32_t> peaks;
  if (static_cast<int64_t>(peaks.size()) < padded / kQuad) peaks.resize(padded / kQuad);
  float *row = scratch_rows(padded), *other = row + padded;
  for (int64_t index = tokens.begin; index < tokens.end; index++) {
    auto* token = reinterpret_cast<Token*>(job.tokens + index * Token::bytes(padded));
    load_row(job, index, row, other);
    token->step = choose_step(row, padded, job.matrix->rounding, peaks.data());
    round_row(row, *job.matrix, token, reinterpret_cast<int8_t*>(other));
  }
}
