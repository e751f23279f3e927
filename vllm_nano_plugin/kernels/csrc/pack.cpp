// Row-major int8 weights to panels (see nano.h), and single rows back.
#include <numeric>

#include "nano.h"

namespace nano {
namespace {

int narrowest_width(const int8_t* row, int64_t columns) {
  uint8_t least = 128, most = 128;
  for (int64_t i = 0; i < columns; i++) {
    least = std::min<uint8_t>(least, row[i] + 128);
    most = std::max<uint8_t>(most, row[i] + 128);
  }
  for (int bits : {2, 4, 6})
    if (128 - least <= zero_point(bits) && most - 128 <= zero_point(bits) + 1) return bits;
  return 8;
}

// Which rows go into which panel, at what width.
struct Plan {
  std::vector<int32_t> order;
  std::vector<int> panel_bits;
  std::vector<int64_t> offsets;
  bool reordered = false;

  Plan(const int8_t* weights, int64_t rows, int64_t columns, bool may_narrow) : order(rows) {
    std::iota(order.begin(), order.end(), 0);
    std::vector<int> bits(rows, 8);
    if (may_narrow) {
      parallel_for(rows, kPanelRows, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; row++) bits[row] = narrowest_width(weights + row * columns, columns);
      });
      // A few empty rows do not repay writing the results out of order.
      reordered = std::accumulate(bits.begin(), bits.end(), int64_t{0}) < 8 * rows * 0.97;
    }
    if (reordered) std::stable_sort(order.begin(), order.end(), [&](int a, int b) { return bits[a] > bits[b]; });

    const int64_t panels = round_up(rows, kPanelRows) / kPanelRows;
    const int64_t groups = round_up(columns, kGroupColumns) / kGroupColumns;
    offsets.push_back(round_up(sizeof(Matrix) + (panels + 1) * sizeof(int64_t), kCacheLine));
    for (int64_t panel = 0; panel < panels; panel++) {
      panel_bits.push_back(reordered ? bits[order[panel * kPanelRows]] : 8);
      offsets.push_back(offsets.back() + sizeof(Panel) + groups * Panel::group_bytes(panel_bits.back()));
    }
  }
};

// `fields` is one row's 16 stored values; `slab` points at that row in the group's first slab.
void pack_group(const uint8_t* fields, int bits, uint8_t* slab) {
  uint32_t quads[kGroupQuads], words[kGroupQuads] = {};
  memcpy(quads, fields, sizeof quads);
  for (int j = 0; j < kGroupQuads; j++) {
    if (bits == 8) words[j] = quads[j];
    if (bits == 2) words[0] |= quads[j] << 2 * j;
    if (bits == 4 || bits == 6) words[j / 2] |= (quads[j] & 0x0F0F0F0F) << j % 2 * 4;
    if (bits == 6) words[2] |= (quads[j] >> 4 & 0x03030303) << 2 * j;
  }
  for (int j = 0; j < bits / 2; j++) memcpy(slab + j * kSlabBytes, words + j, kQuad);
}

void pack_panel(const Matrix& matrix, const Plan& plan, int64_t index, const int8_t* weights, const float* scales,
                const float* bias) {
  auto& panel = const_cast<Panel&>(matrix.panel(index));
  auto* slabs = const_cast<uint8_t*>(panel.weights());
  const int bits = plan.panel_bits[index];
  const int64_t columns = matrix.columns, padded = matrix.padded_columns();
  panel = {};
  panel.bits = bits;
  std::vector<uint8_t> buffer(padded, zero_point(bits));
  uint8_t* __restrict fields = buffer.data();
  for (int r = 0; r < kPanelRows; r++) {
    // Rows past the end repeat the last one; their results are not stored.
    const int32_t row = plan.order[std::min(index * kPanelRows + r, matrix.rows - 1)];
    const int8_t* __restrict values = weights + row * columns;
    int32_t sum = 0;
    for (int64_t i = 0; i < columns; i++) {
      fields[i] = values[i] + zero_point(bits);
      sum += values[i];
    }
    for (int64_t group = 0; group < padded / kGroupColumns; group++)
      pack_group(fields + group * kGroupColumns, bits, slabs + group * Panel::group_bytes(bits) + r * kQuad);
    panel.row[r] = row;
    panel.scale[r] = scales[row];
    panel.shift[r] = -matrix.rounding.static_offset * sum * matrix.rounding.static_step * scales[row];
    if (bias) panel.shift[r] += bias[row];
  }
}

}  // namespace

NANO_API int64_t nano_packed_bytes(const int8_t* weights, int64_t rows, int64_t columns, int64_t may_narrow) {
  return Plan(weights, rows, columns, may_narrow).offsets.back();
}

NANO_API void nano_pack(const int8_t* weights, int64_t rows, int64_t columns, int64_t may_narrow, const float* scales,
                        const float* bias, IsaId isa, int64_t wide_quads, double static_step, double static_offset,
                        int64_t rotates, Matrix* matrix) {
  const Plan plan(weights, rows, columns, may_narrow);
  const Rounding rounding = {wide_quads, static_cast<float>(static_step), static_cast<float>(static_offset), rotates != 0};
  *matrix = {Matrix::kMark, rows, columns, static_cast<int64_t>(plan.panel_bits.size()), isa, rounding, plan.reordered};
  std::copy(plan.offsets.begin(), plan.offsets.end(), const_cast<int64_t*>(matrix->offsets()));
  parallel_for(matrix->panels, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; index++) pack_panel(*matrix, plan, index, weights, scales, bias);
  });
}

// Float32 rows of a matrix that was packed without narrowing. Returns 0 for a row number out of range.
NANO_API int64_t nano_lookup(const Matrix* matrix, int64_t bytes, const int64_t* rows, int64_t count, int64_t columns,
                             float* out) {
  if (!is_packed(matrix, bytes) || matrix->reordered || columns != matrix->columns) return 0;
  if (!std::all_of(rows, rows + count, [&](int64_t row) { return 0 <= row && row < matrix->rows; })) return 0;
  parallel_for(count, 4, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i++) {
      const Panel& panel = matrix->panel(rows[i] / kPanelRows);
      const uint8_t* first = panel.weights() + rows[i] % kPanelRows * kQuad;
      const float scale = panel.scale[rows[i] % kPanelRows];
      for (int64_t k = 0; k < columns; k++)
        out[i * columns + k] = (first[k / kQuad * kSlabBytes + k % kQuad] - zero_point(8)) * scale;
    }
  });
  return 1;
}

}  // namespace nano
