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
  for (int bits = 2; bits < 8; bits++)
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
    if (reordered) offsets.back() += Matrix::places_bytes(rows);
  }
};

// `fields` is the 16 stored values of one of the panel's rows. Rows must come in order.
void pack_group(const uint8_t* fields, int bits, int row, uint8_t* group) {
  uint32_t quads[kGroupQuads], words[kGroupQuads] = {}, top_bits = 0;
  memcpy(quads, fields, sizeof quads);
  const int even = bits / 2 * 2, half = row * kQuad / kHalfSlabBytes;
  for (int j = 0; j < kGroupQuads; j++) {
    if (even == 8) words[j] = quads[j];
    if (even == 2) words[0] |= (quads[j] & 0x03030303) << 2 * j;
    if (even == 4 || even == 6) words[j / 2] |= (quads[j] & 0x0F0F0F0F) << j % 2 * 4;
    if (even == 6) words[2] |= (quads[j] >> 4 & 0x03030303) << 2 * j;
    top_bits |= (quads[j] >> even & 0x01010101) << (j + half * kGroupQuads);
  }
  for (int j = 0; j < even / 2; j++) memcpy(group + j * kSlabBytes + row * kQuad, words + j, kQuad);
  if (bits == even) return;
  uint8_t* shared = group + Panel::group_bytes(even) + row * kQuad % kHalfSlabBytes;
  uint32_t other_row = 0;
  if (half) memcpy(&other_row, shared, kQuad);
  top_bits |= other_row;
  memcpy(shared, &top_bits, kQuad);
}

int value_at(const Panel& panel, int row, int64_t column) {
  const uint8_t* group = panel.weights() + column / kGroupColumns * Panel::group_bytes(panel.bits);
  const int even = panel.bits / 2 * 2, quad = column / kQuad % kGroupQuads, offset = row * kQuad + column % kQuad;
  if (even == 8) return group[quad * kSlabBytes + offset] - zero_point(8);
  int field = even == 2 ? group[offset] >> 2 * quad & 3 : group[quad / 2 * kSlabBytes + offset] >> quad % 2 * 4 & 15;
  if (even == 6) field |= (group[2 * kSlabBytes + offset] >> 2 * quad & 3) << 4;
  if (panel.bits > even) {
    const int shared = group[Panel::group_bytes(even) + offset % kHalfSlabBytes];
    field |= (shared >> (quad + offset / kHalfSlabBytes * kGroupQuads) & 1) << even;
  }
  return field - zero_point(panel.bits);
}

// Sylvester's transform, which is its own inverse.
void turn_back(float* row, int64_t columns) {
  for (int distance = 1; distance < kRotationBlock; distance *= 2) {
    for (int64_t first = 0; first < columns; first += 2 * distance) {
      for (int64_t i = first; i < first + distance; i++) {
        const float sum = row[i] + row[i + distance], difference = row[i] - row[i + distance];
        row[i] = sum, row[i + distance] = difference;
      }
    }
  }
  for (int64_t i = 0; i < columns; i++) row[i] *= 0.125f;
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
      pack_group(fields + group * kGroupColumns, bits, r, slabs + group * Panel::group_bytes(bits));
    panel.row[r] = row;
    panel.scale[r] = scales[row];
    panel.shift[r] = -matrix.rounding.static_offset * sum * matrix.rounding.static_step * scales[row];
    if (bias) panel.shift[r] += bias[row];
  }
}

}  // namespace

NANO_API int64_t nano_packed_bytes(const int8_t* weights, int64_t rows, int64_t columns, int64_t may_narrow) try {
  return Plan(weights, rows, columns, may_narrow).offsets.back();
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

NANO_API int64_t nano_pack(const int8_t* weights, int64_t rows, int64_t columns, int64_t may_narrow, const float* scales,
                           const float* bias, IsaId isa, int64_t wide_quads, double static_step, double static_offset,
                           int64_t rotates, int64_t spares_sinks, Matrix* matrix) try {
  const Plan plan(weights, rows, columns, may_narrow);
  const Rounding rounding = {wide_quads, static_cast<float>(static_step), static_cast<float>(static_offset),
                             rotates != 0, spares_sinks != 0};
  *matrix = {Matrix::kMark, rows, columns, static_cast<int64_t>(plan.panel_bits.size()), isa, rounding, plan.reordered};
  std::copy(plan.offsets.begin(), plan.offsets.end(), const_cast<int64_t*>(matrix->offsets()));
  if (plan.reordered)
    for (int32_t place = 0; place < rows; place++) const_cast<int32_t*>(matrix->places())[plan.order[place]] = place;
  parallel_for(matrix->panels, 1, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; index++) pack_panel(*matrix, plan, index, weights, scales, bias);
  });
  return 1;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

// Float32 rows, turned back if they are rotated. Returns 0 for a row number out of range.
NANO_API int64_t nano_lookup(const Matrix* matrix, int64_t bytes, const int64_t* rows, int64_t count, int64_t columns,
                             float* out) try {
  if (!is_packed(matrix, bytes) || columns != matrix->columns) return 0;
  if (!std::all_of(rows, rows + count, [&](int64_t row) { return 0 <= row && row < matrix->rows; })) return 0;
  parallel_for(count, 4, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; i++) {
      const int64_t place = matrix->reordered ? matrix->places()[rows[i]] : rows[i], r = place % kPanelRows;
      const Panel& panel = matrix->panel(place / kPanelRows);
      float* row = out + i * columns;
      for (int64_t k = 0; k < columns; k++) row[k] = value_at(panel, r, k) * panel.scale[r];
      if (matrix->rounding.rotates) turn_back(row, columns);
    }
  });
  return 1;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

}  // namespace nano
