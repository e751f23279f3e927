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

// Multiplies each block, of eight values or more, by Sylvester's Hadamard matrix, unscaled.
NANO_INLINE void butterflies(float* values, int64_t count, int block) {
  using Eight = float __attribute__((vector_size(32), aligned(4), may_alias));
  for (int64_t first = 0; first < count; first += block) {
    Eight* parts = reinterpret_cast<Eight*>(values + first);
    NANO_UNROLL for (int i = 0; i < block / 8; i++) {
      Eight v = parts[i];
      v = Eight{v[1], v[0], v[3], v[2], v[5], v[4], v[7], v[6]} + v * Eight{1, -1, 1, -1, 1, -1, 1, -1};
      v = Eight{v[2], v[3], v[0], v[1], v[6], v[7], v[4], v[5]} + v * Eight{1, 1, -1, -1, 1, 1, -1, -1};
      parts[i] = Eight{v[4], v[5], v[6], v[7], v[0], v[1], v[2], v[3]} + v * Eight{1, 1, 1, 1, -1, -1, -1, -1};
    }
    NANO_UNROLL for (int distance = 1; distance < block / 8; distance *= 2) {
      NANO_UNROLL for (int i = 0; i < block / 8; i++) {
        if (i & distance) continue;
        const Eight sum = parts[i] + parts[i + distance], difference = parts[i] - parts[i + distance];
        parts[i] = sum, parts[i + distance] = difference;
      }
    }
  }
}

inline void rotate(float* row, int64_t columns) {
  butterflies(row, columns, kRotationBlock);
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
  if (job.matrix->rounding.rotates) rotate(row, columns);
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

// A few huge values have left the rest too few bits.
inline bool is_sink(const float* row, int64_t columns, float largest) {
  const float per_step = 1 / clamp(largest / 127, __FLT_MIN__, __FLT_MAX__);
  int32_t total = 0;
  for (int64_t i = 0; i < columns; i++) total += static_cast<int32_t>(__builtin_fabsf(row[i]) * per_step + 0.5f);
  return total < kSinkMeanCode * columns;
}

struct Step {
  float size;
  bool has_high_term;
};

// NaN for a row that is not finite, so that the fault reaches the output as it would in float.
inline Step choose_step(const float* row, const Matrix& matrix, int32_t* __restrict peaks) {
  const int64_t padded = matrix.padded_columns();
  const Rounding rounding = matrix.rounding;
  int32_t largest = 0;
  for (int64_t i = 0; i < padded; i++) largest = larger(largest, magnitude(row[i]));
  if (largest >= magnitude(__builtin_inff())) return {__builtin_nanf(""), false};
  if (rounding.static_step > 0) return {rounding.static_step, false};

  const int64_t quads = padded / kQuad;
  const bool is_spared = rounding.spares_sinks && is_sink(row, matrix.columns, bits_as<float>(largest));
  int32_t narrow = rounding.wide_quads || is_spared ? 0 : largest;
  if (0 < rounding.wide_quads && rounding.wide_quads < quads) {
    for (int64_t quad = 0; quad < quads; quad++) {
      const float* four = row + quad * kQuad;
      peaks[quad] = larger(larger(magnitude(four[0]), magnitude(four[1])), larger(magnitude(four[2]), magnitude(four[3])));
    }
    narrow = largest_after(peaks, quads, rounding.wide_quads, largest);
  }
  const float finest = clamp(bits_as<float>(largest) / kLargestCode, __FLT_MIN__, __FLT_MAX__);
  return {clamp(bits_as<float>(narrow) / 127, finest, __FLT_MAX__), narrow < largest};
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

// These two return the sums of their codes.
inline int32_t round_to_one_term(const float* __restrict row, int64_t padded, float step, float offset, int8_t* __restrict low) {
  int32_t sum = 0;
  for (int64_t i = 0; i < padded; i++) {
    const int32_t code = static_cast<int32_t>(__builtin_rintf(clamp(row[i] / step + offset, -128, 127)));
    low[i] = code;
    sum += code;
  }
  return sum;
}

inline std::pair<int32_t, int32_t> round_to_two_terms(const float* __restrict row, int64_t padded, float step,
                                                      int8_t* __restrict low, int8_t* __restrict high) {
  int32_t low_sum = 0, high_sum = 0;
  for (int64_t i = 0; i < padded; i++) {
    const float code = __builtin_rintf(clamp(row[i] / step, -kLargestCode, kLargestCode));
    const int32_t upper = static_cast<int32_t>(__builtin_rintf(code * (1.0f / kHighUnit)));
    const int32_t lower = static_cast<int32_t>(code) - upper * kHighUnit;
    low[i] = lower;
    high[i] = upper;
    low_sum += lower;
    high_sum += upper;
  }
  return {low_sum, high_sum};
}

// Lists what the dense product of a term leaves out: its large pairs, and all of it unless it `is_dense`.
inline void list_extras(Token* token, Term term, int8_t* codes, int64_t padded, bool is_dense, int8_t* scratch) {
  Extra *first = token->extras(term, padded), *end = first;
  if constexpr (Isa::kAddsPairsIn16Bits) {
    separate_large_pairs(codes, padded, scratch);
    end = append_quads(scratch, padded, end);
  }
  if (!is_dense) end = append_quads(codes, padded, end);
  token->extra_count[term] = end - first;
}

inline void round_row(const float* row, const Matrix& matrix, Step step, Token* token, int8_t* scratch) {
  const int64_t padded = matrix.padded_columns();
  int8_t* low = token->dense(kLow, padded);
  *token = {step.size};
  if (step.has_high_term || matrix.is_all_wide()) {
    int8_t* high = matrix.is_all_wide() ? token->dense(kHigh, padded) : scratch + padded;
    std::tie(token->sum[kLow], token->sum[kHigh]) = round_to_two_terms(row, padded, step.size, low, high);
    list_extras(token, kHigh, high, padded, matrix.is_all_wide(), scratch);
  } else {
    token->sum[kLow] = round_to_one_term(row, padded, step.size, matrix.rounding.static_offset, low);
  }
  list_extras(token, kLow, low, padded, true, scratch);
}

void encode(const EncodeJob& job, Range tokens) {
  const int64_t padded = job.matrix->padded_columns();
  static thread_local std::vector<int32_t> peaks;
  if (static_cast<int64_t>(peaks.size()) < padded / kQuad) peaks.resize(padded / kQuad);
  float *row = scratch_rows(padded), *other = row + padded;
  for (int64_t index = tokens.begin; index < tokens.end; index++) {
    auto* token = reinterpret_cast<Token*>(job.tokens + index * Token::bytes(padded));
    load_row(job, index, row, other);
    const Step step = choose_step(row, *job.matrix, peaks.data());
    round_row(row, *job.matrix, step, token, reinterpret_cast<int8_t*>(other));
  }
}
