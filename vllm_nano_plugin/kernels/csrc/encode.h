// Float rows to tokens (see nano.h). Included once for each instruction set.
// numerics/activations.py states the same arithmetic in torch.

inline void add_and_normalize(const EncodeJob& job, int64_t index, float* __restrict row, float* __restrict other) {
  const int64_t columns = job.matrix->columns, padded = job.matrix->padded_columns();
  if (job.residual) {
    const int64_t start = index * columns * size_of(job.dtype);
    load_floats(job.residual + start, job.dtype, columns, other);
    for (int64_t i = 0; i < columns; i++) row[i] += other[i];
    store_floats(row, columns, job.dtype, job.new_residual + start);
  }
  // A fixed number of partial sums gives the same bits at every vector width.
  using Partials = float __attribute__((vector_size(kGroupColumns * sizeof(float))));
  Partials squares = {}, values;
  for (int64_t i = 0; i < padded; i += kGroupColumns) {
    memcpy(&values, row + i, sizeof values);
    squares += values * values;
  }
  float total = 0;
  for (int lane = 0; lane < kGroupColumns; lane++) total += squares[lane];
  const float factor = 1 / __builtin_sqrtf(total / columns + job.epsilon);
  load_floats(job.gamma, job.dtype, columns, other);
  for (int64_t i = 0; i < columns; i++) row[i] = row[i] * factor * other[i];
}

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

inline void load_row(const EncodeJob& job, int64_t index, float* __restrict row, float* __restrict other) {
  const int64_t columns = job.matrix->columns, row_bytes = columns * size_of(job.dtype);
  const char* source = job.x + index * row_bytes * input_parts(job.activation);
  load_floats(source, job.dtype, columns, row);
  for (int64_t i = columns; i < job.matrix->padded_columns(); i++) row[i] = 0;
  if (input_parts(job.activation) == 2) load_floats(source + row_bytes, job.dtype, columns, other);
  activate(job.activation, row, other, columns);
  if (job.gamma) add_and_normalize(job, index, row, other);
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

inline void round_row(const float* __restrict row, int64_t padded, Rounding rounding, Token* token) {
  const bool is_static = rounding.static_step > 0;
  const float least = is_static ? -128 : -kLargestCode, most = is_static ? 127 : kLargestCode;
  const float step = token->step, offset = rounding.static_offset;
  int8_t* __restrict low = token->low();
  int8_t* __restrict high = token->high(padded);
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
  uint16_t* wide = token->wide(padded);
  int32_t count = 0;
  for (int64_t i = 0; i < padded; i += kGroupColumns) {
    const __m128i group = _mm_loadu_si128(reinterpret_cast<const __m128i*>(high + i));
    int set = 0xF ^ _mm_movemask_ps(_mm_castsi128_ps(_mm_cmpeq_epi32(group, _mm_setzero_si128())));
    for (; set; set &= set - 1) wide[count++] = i / kQuad + __builtin_ctz(set);
  }
  *token = {step, low_sum, high_sum, count};
}

void encode(const EncodeJob& job, Range tokens) {
  const int64_t padded = job.matrix->padded_columns();
  static thread_local std::vector<float> floats;
  static thread_local std::vector<int32_t> peaks;
  if (static_cast<int64_t>(floats.size()) < 2 * padded) {
    floats.resize(2 * padded);
    peaks.resize(padded / kQuad);
  }
  float* row = floats.data();
  for (int64_t index = tokens.begin; index < tokens.end; index++) {
    auto* token = reinterpret_cast<Token*>(job.tokens + index * Token::bytes(padded));
    load_row(job, index, row, row + padded);
    token->step = choose_step(row, padded, job.matrix->rounding, peaks.data());
    round_row(row, padded, job.matrix->rounding, token);
  }
}
