// Tokens times panels (see nano.h). Included once for each instruction set, after a struct `Isa` with:
//   Vector, Bytes              its register, as 32-bit lanes and as unsigned 32-bit lanes for unpacking
//   kTileTokens, vectors(n)    the tile that its registers hold: tokens, and weight vectors for n tokens
//   kAddsPairsIn16Bits         whether `dot` is exact only for codes that encode.h has separated
//   bias(bits)                 what `dot` adds to each weight
//   dot<Bits>(sums, w, x)      sums + the products of stored weights and int8 codes, four to a lane

using Vector = Isa::Vector;
using Bytes = Isa::Bytes;
constexpr int kLanes = sizeof(Vector) / sizeof(int32_t);
using Sums = uint32_t[kPanelRows];  // unsigned: biased sums may wrap before the bias is taken out

NANO_INLINE Bytes load(const uint8_t* source) { return *reinterpret_cast<const Bytes*>(source); }

NANO_INLINE Vector broadcast(const int8_t* quad) {
  int32_t codes;
  __builtin_memcpy(&codes, quad, sizeof codes);
  return Vector{} + codes;
}

// One vector of quad `quad` of a group, a byte for each weight.
template <int Bits>
NANO_INLINE Vector unpack(const uint8_t* group, int quad) {
  if constexpr (Bits == 8) return Vector(load(group + quad * kSlabBytes));
  if constexpr (Bits == 2) return Vector(load(group) >> (2 * quad) & 0x03030303);
  const Bytes nibbles = load(group + quad / 2 * kSlabBytes) >> (quad % 2 * 4) & 0x0F0F0F0F;
  if constexpr (Bits == 4) return Vector(nibbles);
  return Vector(nibbles | Bytes(unpack<2>(group + 2 * kSlabBytes, quad)) << 4);
}

constexpr int64_t kStreamDistance = 4096;

// AMD's own prefetcher follows one stream best when it is left alone. Intel's stops at the end of each page.
inline bool streams_unaided() {
#if defined(__x86_64__)
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

// Asks for weights ahead of their use, evenly over the arithmetic, so that the two overlap.
struct Lookahead {
  const uint8_t* next;
  int64_t group_bytes;  // how far to advance for each group that is multiplied
};

template <int Bits, int Tokens, int Vectors>
NANO_INLINE void dense_tile(const uint8_t* weights, const int8_t* const* codes, int64_t groups,
                            Lookahead& lookahead, uint32_t* out) {
  Vector sums[Tokens][Vectors] = {};
  const uint8_t* next = lookahead.next;
  const int64_t advance = lookahead.group_bytes;
  for (int64_t group = 0; group < groups; group++, weights += Panel::group_bytes(Bits)) {
    for (int64_t line = 0; line < advance; line += kCacheLine) __builtin_prefetch(next + line, 0, 2);
    next += advance;
    NANO_UNROLL for (int quad = 0; quad < kGroupQuads; quad++) {
      Vector w[Vectors];
      NANO_UNROLL for (int v = 0; v < Vectors; v++) w[v] = unpack<Bits>(weights + v * sizeof(Vector), quad);
      NANO_UNROLL for (int t = 0; t < Tokens; t++) {
        const Vector x = broadcast(codes[t] + group * kGroupColumns + quad * kQuad);
        NANO_UNROLL for (int v = 0; v < Vectors; v++) sums[t][v] = Isa::dot<Bits>(sums[t][v], w[v], x);
      }
    }
  }
  lookahead.next = next;
  NANO_UNROLL for (int t = 0; t < Tokens; t++)
    NANO_UNROLL for (int v = 0; v < Vectors; v++)
      *reinterpret_cast<Vector*>(out + t * kPanelRows + v * kLanes) = sums[t][v];
}

constexpr int vectors_for(int tokens, int rows) { return std::min(Isa::vectors(tokens), rows / kLanes); }

// Every column of `count` tokens, for `Rows` rows.
template <int Bits, int Rows, int Tokens = Isa::kTileTokens>
void dense_sums(const uint8_t* weights, const int8_t* const* codes, int64_t groups, int count, Lookahead& lookahead,
                Sums* out) {
  if constexpr (Tokens > 1)
    if (count < Tokens) return dense_sums<Bits, Rows, Tokens - 1>(weights, codes, groups, count, lookahead, out);
  constexpr int kVectors = vectors_for(Tokens, Rows);
  for (int v = 0; v < Rows / kLanes; v += kVectors)
    dense_tile<Bits, Tokens, kVectors>(weights + v * sizeof(Vector), codes, groups, lookahead, *out + v * kLanes);
}

template <class Element>
inline void scatter(const char* values, const int32_t* rows, int count, char* out) {
  for (int i = 0; i < count; i++) memcpy(out + rows[i] * sizeof(Element), values + i * sizeof(Element), sizeof(Element));
}

// A panel, or one strip of it. It turns the dense sums of a token into results.
template <int Bits, int Rows>
class Rowset {
 public:
  Rowset(const MultiplyJob& job, int64_t index, int first)
      : job_(job), panel_(job.matrix->panel(index)), first_(first), padded_(job.matrix->padded_columns()) {
    count_ = std::min<int64_t>(Rows, job.matrix->rows - index * kPanelRows - first);
    for (int r = 0; job.bias && r < count_; r++)
      load_floats(job.bias + panel_.row[first + r] * size_of(job.dtype), job.dtype, 1, shift_ + r);
    for (int r = 0; r < Rows; r++) shift_[r] += panel_.shift[first + r];
  }

  const uint8_t* weights() const { return panel_.weights() + first_ * kQuad; }

  // `high` is null if the token has no dense high term.
  NANO_INLINE void finish(int64_t row, const uint32_t* low, const uint32_t* high) const {
    Token& token = job_.token(row);
    Floats lows[kVectors], highs[kVectors];
    add_extras(token, kLow, low, lows);
    add_extras(token, kHigh, high, highs);
    alignas(kCacheLine) float results[Rows];
    NANO_UNROLL for (int v = 0; v < kVectors; v++) {
      const Floats scale = *reinterpret_cast<const Floats*>(panel_.scale + first_ + v * kLanes);
      const Floats shift = *reinterpret_cast<const Floats*>(shift_ + v * kLanes);
      const Floats sum = lows[v] + highs[v] * static_cast<float>(kHighUnit);
      *reinterpret_cast<Floats*>(results + v * kLanes) = sum * token.step * scale + shift;
    }
    store(results, row);
  }

 private:
  using Floats = float __attribute__((vector_size(sizeof(Vector)), may_alias));
  static constexpr int kVectors = Rows / kLanes;

  NANO_INLINE void add_extras(Token& token, Term term, const uint32_t* dense, Floats* out) const {
    Vector sums[kVectors] = {};
    if (dense) NANO_UNROLL for (int v = 0; v < kVectors; v++) sums[v] = *reinterpret_cast<const Vector*>(dense + v * kLanes);
    const Extra* extra = token.extras(term, padded_);
    for (const Extra* end = extra + token.extra_count[term]; extra < end; extra++) {
      const uint8_t* group = weights() + extra->quad / kGroupQuads * Panel::group_bytes(Bits);
      const Vector x = Vector{} + extra->codes;
      NANO_UNROLL for (int v = 0; v < kVectors; v++)
        sums[v] = Isa::dot<Bits>(sums[v], unpack<Bits>(group + v * sizeof(Vector), extra->quad % kGroupQuads), x);
    }
    const uint32_t bias = Isa::bias(Bits) * static_cast<uint32_t>(token.sum[term]);
    NANO_UNROLL for (int v = 0; v < kVectors; v++) out[v] = __builtin_convertvector(Vector(Bytes(sums[v]) - bias), Floats);
  }

  NANO_INLINE void store(const float* results, int64_t row) const {
    char* out = job_.out + row * job_.matrix->rows * size_of(job_.dtype);
    if (!job_.matrix->reordered && count_ == Rows)
      return store_floats(results, Rows, job_.dtype, out + panel_.row[first_] * size_of(job_.dtype));
    alignas(kCacheLine) char values[Rows * sizeof(float)];
    store_floats(results, Rows, job_.dtype, values);
    (job_.dtype == kFloat32 ? scatter<uint32_t> : scatter<uint16_t>)(values, panel_.row + first_, count_, out);
  }

  alignas(kCacheLine) float shift_[Rows] = {};
  const MultiplyJob& job_;
  const Panel& panel_;
  int first_, count_;  // the count is not positive for a strip past the last row
  int64_t padded_;
};

template <int Bits, int Rows>
void multiply_rows(const MultiplyJob& job, int64_t index, int first_row, Range tokens) {
  const Rowset<Bits, Rows> rowset(job, index, first_row);
  const int64_t padded = job.matrix->padded_columns(), groups = padded / kGroupColumns;
  const int64_t count = tokens.end - tokens.begin, tiles = round_up(count, Isa::kTileTokens) / Isa::kTileTokens;
  const int64_t passes = tiles * (Rows / kLanes / vectors_for(count / tiles, Rows));
  const bool is_all_wide = job.matrix->is_all_wide();
  // One pass streams through the panel. Several find it cached, and fetch the next one meanwhile.
  Lookahead none = {rowset.weights(), 0};
  const bool looks_ahead = Rows == kPanelRows && (passes > 1 || !streams_unaided());
  Lookahead lookahead = {rowset.weights() + (passes == 1 ? kStreamDistance : groups * Panel::group_bytes(Bits)),
                         looks_ahead ? round_up(Panel::group_bytes(Bits), passes) / passes : 0};
  for (int64_t tile = 0; tile < tiles; tile++) {
    const int64_t first = tokens.begin + count * tile / tiles;
    const int size = tokens.begin + count * (tile + 1) / tiles - first;
    const int8_t* codes[2][Isa::kTileTokens] = {};
    for (int t = 0; t < size; t++)
      for (Term term : {kLow, kHigh}) codes[term][t] = job.token(first + t).dense(term, padded);
    alignas(kCacheLine) Sums low[Isa::kTileTokens], high[Isa::kTileTokens];
    dense_sums<Bits, Rows>(rowset.weights(), codes[kLow], groups, size, lookahead, low);
    if (is_all_wide) dense_sums<Bits, Rows>(rowset.weights(), codes[kHigh], groups, size, none, high);
    for (int t = 0; t < size; t++) rowset.finish(first + t, low[t], is_all_wide ? high[t] : nullptr);
  }
}

// Calls `function` with the panel's width as a compile-time constant.
template <class Function>
NANO_INLINE void with_bits(const Panel& panel, Function function) {
  switch (panel.bits) {
    case 8: return function(std::integral_constant<int, 8>());
    case 6: return function(std::integral_constant<int, 6>());
    case 4: return function(std::integral_constant<int, 4>());
    default: return function(std::integral_constant<int, 2>());
  }
}

void multiply(const MultiplyJob& job, Range tokens, Range strips) {
  for (int64_t strip = strips.begin; strip < strips.end && tokens.begin < tokens.end;) {
    const int64_t index = strip / kPanelStrips, first_row = strip % kPanelStrips * kStripRows;
    const bool is_whole = first_row == 0 && strip + kPanelStrips <= strips.end;
    with_bits(job.matrix->panel(index), [&](auto bits) {
      constexpr int kBits = decltype(bits)::value;
      (is_whole ? multiply_rows<kBits, kPanelRows> : multiply_rows<kBits, kStripRows>)(job, index, first_row, tokens);
    });
    strip += is_whole ? kPanelStrips : 1;
  }
}
