// The dense sums on AMX. Included after routines.h, and after a struct `Tiles` with the six tile operations:
//   configure(config), release(), zero<T>(), load<T>(rows, stride), store<T>(rows, stride)
//   dot<S, C, W>()    S += signed codes C times unsigned weights W
// A tile has 16 rows of 64 bytes. Sixteen slabs of a strip are already a tile of weights.

constexpr int kTileRows = 16, kTileBytes = 64;
constexpr int kTileQuads = kTileBytes / kQuad;
constexpr int kBlockRows = 2 * kTileRows;  // tokens, and weight rows, that the four accumulators cover
constexpr int64_t kLeastTileTokens = 8;    // fewer wait for memory either way

struct alignas(kCacheLine) TileConfig {
  uint8_t palette = 1, start_row = 0, reserved[14] = {};
  uint16_t bytes[16] = {kTileBytes, kTileBytes, kTileBytes, kTileBytes, kTileBytes, kTileBytes, kTileBytes, kTileBytes};
  uint8_t rows[16] = {kTileRows, kTileRows, kTileRows, kTileRows, kTileRows, kTileRows, kTileRows, kTileRows};
};

// One term of some tokens as whole tiles, with zeros past the last token and the last column.
class TiledCodes {
 public:
  void fill(const MultiplyJob& job, Range tokens, Term term) {
    const int64_t padded = job.matrix->padded_columns(), count = tokens.end - tokens.begin;
    steps_ = round_up(padded, kTileBytes) / kTileBytes;
    lines_.assign(round_up(count, kBlockRows) * steps_, Line{});
    for (int64_t t = 0; t < count; t++) {
      const int8_t* codes = job.token(tokens.begin + t).dense(term, padded);
      for (int64_t step = 0; step < steps_; step++) {
        const int64_t size = std::min<int64_t>(kTileBytes, padded - step * kTileBytes);
        memcpy(&lines_[place(t, step)], codes + step * kTileBytes, size);
      }
    }
  }

  int64_t steps() const { return steps_; }
  const Line* tile(int64_t token, int64_t step) const { return &lines_[place(token, step)]; }

 private:
  int64_t place(int64_t token, int64_t step) const {
    return (token / kTileRows * steps_ + step) * kTileRows + token % kTileRows;
  }

  std::vector<Line> lines_;
  int64_t steps_ = 0;
};

// 32 tokens from `token` on, times a whole panel. Tiles 0 to 3 hold sums, 4 and 5 codes, and 6 and 7 weights.
inline void tile_sums(const TiledCodes& codes, int64_t token, const uint8_t* slabs, Sums* out) {
  for (int row = 0; row < kPanelRows; row += kBlockRows) {
    Tiles::zero<0>(), Tiles::zero<1>(), Tiles::zero<2>(), Tiles::zero<3>();
    for (int64_t step = 0; step < codes.steps(); step++) {
      const uint8_t* weights = slabs + step * kTileQuads * kSlabBytes + row * kQuad;
      Tiles::load<4>(codes.tile(token, step), kTileBytes);
      Tiles::load<6>(weights, kSlabBytes);
      Tiles::dot<0, 4, 6>();
      Tiles::load<7>(weights + kTileBytes, kSlabBytes);
      Tiles::dot<1, 4, 7>();
      Tiles::load<5>(codes.tile(token + kTileRows, step), kTileBytes);
      Tiles::dot<2, 5, 6>();
      Tiles::dot<3, 5, 7>();
    }
    Tiles::store<0>(out[0] + row, sizeof(Sums));
    Tiles::store<1>(out[0] + row + kTileRows, sizeof(Sums));
    Tiles::store<2>(out[kTileRows] + row, sizeof(Sums));
    Tiles::store<3>(out[kTileRows] + row + kTileRows, sizeof(Sums));
  }
}

void multiply_panel_with_tiles(const MultiplyJob& job, int64_t index, Range tokens, const TiledCodes* codes) {
  const Panel& stored = job.matrix->panel(index);
  const int64_t padded = job.matrix->padded_columns();
  const bool has_whole_tiles = stored.bits == 8 && padded % kTileBytes == 0;
  const Panel& panel = has_whole_tiles ? stored : widened(stored, {0, kPanelRows}, padded);
  const Rowset<8, kPanelRows> rowset(job, panel, index, 0);
  const uint8_t* slabs = panel.weights();
  const bool is_all_wide = job.matrix->is_all_wide();
  for (int64_t first = tokens.begin; first < tokens.end; first += kBlockRows) {
    alignas(kCacheLine) Sums low[kBlockRows], high[kBlockRows];
    tile_sums(codes[kLow], first - tokens.begin, slabs, low);
    if (is_all_wide) tile_sums(codes[kHigh], first - tokens.begin, slabs, high);
    for (int t = 0; t < kBlockRows && first + t < tokens.end; t++)
      rowset.finish(first + t, low[t], is_all_wide ? high[t] : nullptr);
  }
}

void multiply_with_tiles(const MultiplyJob& job, Range tokens, Range strips) {
  const Range panels = {round_up(strips.begin, kPanelStrips) / kPanelStrips, strips.end / kPanelStrips};
  if (tokens.end - tokens.begin < kLeastTileTokens || panels.begin >= panels.end) return multiply(job, tokens, strips);
  multiply(job, tokens, {strips.begin, panels.begin * kPanelStrips});
  multiply(job, tokens, {panels.end * kPanelStrips, strips.end});

  static thread_local TiledCodes codes[2];
  codes[kLow].fill(job, tokens, kLow);
  if (job.matrix->is_all_wide()) codes[kHigh].fill(job, tokens, kHigh);
  static const TileConfig config;
  Tiles::configure(&config);  // on every call, since vLLM's attention configures this thread's tiles too
  for (int64_t index = panels.begin; index < panels.end; index++) multiply_panel_with_tiles(job, index, tokens, codes);
  Tiles::release();  // or each switch of threads would save and restore 8 kB
}
