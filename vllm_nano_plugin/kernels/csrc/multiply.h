// Tokens times panels (see nano.h). Included once for each instruction set, after a struct `Isa` with:
//   Vector, Bytes              its register, as 32-bit lanes and as unsigned 32-bit lanes for unpacking
//   kTileTokens, vectors(n)    the tile that its registers hold: tokens, and weight vectors for n tokens
//   bias(bits)                 what `dot` adds to each weight
//   dot<Bits>(sums, w, x)      sums + the products of stored weights and int8 codes, four to a lane

using Vector = Isa::Vector;
using Bytes = Isa::Bytes;
constexpr int kLanes = sizeof(Vector) / sizeof(int32_t);
constexpr int kPanelVectors = kPanelRows / kLanes;
using Sums = uint32_t[kPanelRows];  // unsigned: biased sums may wrap before the bias is taken out

#define NANO_INLINE inline __attribute__((always_inline))
#define NANO_UNROLL _Pragma("GCC unroll 8")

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

// Every column of `count` tokens.
template <int Bits, int Tokens = Isa::kTileTokens>
void dense_sums(const Panel& panel, const int8_t* const* codes, int64_t groups, int count,
                Lookahead& lookahead, Sums* out) {
  if constexpr (Tokens > 1)
    if (count < Tokens) return dense_sums<Bits, Tokens - 1>(panel, codes, groups, count, lookahead, out);
  constexpr int kVectors = Isa::vectors(Tokens);
  for (int v = 0; v < kPanelVectors; v += kVectors)
    dense_tile<Bits, Tokens, kVectors>(panel.weights() + v * sizeof(Vector), codes, groups, lookahead,
                                       *out + v * kLanes);
}

// The wide quads of one token.
template <int Bits>
NANO_INLINE void wide_sums(const Panel& panel, Token& token, int64_t padded, Sums& out) {
  Vector sums[kPanelVectors] = {};
  const uint16_t* wide = token.wide(padded);
  for (int i = 0; i < token.wide_count; i++) {
    const uint8_t* group = panel.weights() + wide[i] / kGroupQuads * Panel::group_bytes(Bits);
    const Vector x = broadcast(token.high(padded) + wide[i] * kQuad);
    NANO_UNROLL for (int v = 0; v < kPanelVectors; v++)
      sums[v] = Isa::dot<Bits>(sums[v], unpack<Bits>(group + v * sizeof(Vector), wide[i] % kGroupQuads), x);
  }
  NANO_UNROLL for (int v = 0; v < kPanelVectors; v++) *reinterpret_cast<Vector*>(out + v * kLanes) = sums[v];
}

template <class Element>
inline void scatter(const char* values, const int32_t* rows, int count, char* out) {
  for (int i = 0; i < count; i++) memcpy(out + rows[i] * sizeof(Element), values + i * sizeof(Element), sizeof(Element));
}

NANO_INLINE void store_results(const MultiplyJob& job, const Panel& panel, int rows, const float* results, int64_t token) {
  char* out = job.out + token * job.matrix->rows * size_of(job.dtype);
  if (!job.matrix->reordered && rows == kPanelRows)
    return store_floats(results, kPanelRows, job.dtype, out + panel.row[0] * size_of(job.dtype));
  alignas(kCacheLine) char values[kPanelRows * sizeof(float)];
  store_floats(results, kPanelRows, job.dtype, values);
  (job.dtype == kFloat32 ? scatter<uint32_t> : scatter<uint16_t>)(values, panel.row, rows, out);
}

template <int Bits>
void multiply_panel(const MultiplyJob& job, int64_t index, Range tokens) {
  const Matrix& matrix = *job.matrix;
  const Panel& panel = matrix.panel(index);
  const int64_t padded = matrix.padded_columns(), groups = padded / kGroupColumns;
  const int rows = matrix.rows - index * kPanelRows < kPanelRows ? matrix.rows - index * kPanelRows : kPanelRows;

  alignas(kCacheLine) float shift[kPanelRows] = {};
  if (job.bias)
    for (int r = 0; r < rows; r++) load_floats(job.bias + panel.row[r] * size_of(job.dtype), job.dtype, 1, shift + r);
  for (int r = 0; r < kPanelRows; r++) shift[r] += panel.shift[r];

  const int64_t count = tokens.end - tokens.begin, tiles = round_up(count, Isa::kTileTokens) / Isa::kTileTokens;
  const int64_t passes = tiles * (kPanelVectors / Isa::vectors(count / tiles));
  // One pass streams through the panel. Several find it cached, and fetch the next one meanwhile.
  Lookahead lookahead = {panel.weights() + (passes == 1 ? kStreamDistance : groups * Panel::group_bytes(Bits)),
                         round_up(Panel::group_bytes(Bits), passes) / passes};
  Lookahead none = {panel.weights(), 0};

  for (int64_t tile = 0; tile < tiles; tile++) {
    const int64_t first = tokens.begin + count * tile / tiles;
    const int size = tokens.begin + count * (tile + 1) / tiles - first;
    Token* members[Isa::kTileTokens] = {};
    const int8_t *low_codes[Isa::kTileTokens] = {}, *high_codes[Isa::kTileTokens] = {};
    int64_t wide = 0;
    for (int t = 0; t < size; t++) {
      members[t] = &job.token(first + t);
      low_codes[t] = members[t]->low();
      high_codes[t] = members[t]->high(padded);
      wide += members[t]->wide_count;
    }
    alignas(kCacheLine) Sums low[Isa::kTileTokens], high[Isa::kTileTokens];
    dense_sums<Bits>(panel, low_codes, groups, size, lookahead, low);
    // Both ways give the same integers; the dense one is faster once a quarter of the quads are wide.
    if (wide > size * groups)
      dense_sums<Bits>(panel, high_codes, groups, size, none, high);
    else
      for (int t = 0; t < size; t++) wide_sums<Bits>(panel, *members[t], padded, high[t]);

    for (int t = 0; t < size; t++) {
      const Token token = *members[t];
      const uint32_t low_bias = Isa::bias(Bits) * token.low_sum, high_bias = Isa::bias(Bits) * token.high_sum;
      alignas(kCacheLine) float results[kPanelRows];
      for (int r = 0; r < kPanelRows; r++) {
        const float sum = static_cast<float>(static_cast<int32_t>(low[t][r] - low_bias)) +
                          static_cast<float>(static_cast<int32_t>(high[t][r] - high_bias)) * kHighUnit;
        results[r] = sum * token.step * panel.scale[r] + shift[r];
      }
      store_results(job, panel, rows, results, first + t);
    }
  }
}

void multiply(const MultiplyJob& job, Range tokens, Range panels) {
  for (int64_t index = panels.begin; index < panels.end; index++) {
    switch (job.matrix->panel(index).bits) {
      case 8: multiply_panel<8>(job, index, tokens); break;
      case 6: multiply_panel<6>(job, index, tokens); break;
      case 4: multiply_panel<4>(job, index, tokens); break;
      default: multiply_panel<2>(job, index, tokens);
    }
  }
}
