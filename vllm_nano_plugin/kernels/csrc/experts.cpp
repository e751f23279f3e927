// A layer of routed experts in one call. A "pair" is a token and one of the experts that it chose.
//
// Pairs are sorted by expert, so that each expert multiplies a run of rows. Every row is computed from its own
// token alone, so the bits depend neither on the other tokens nor on the number of threads.
#include <atomic>

#include "nano.h"

namespace nano {
namespace {

constexpr int64_t kScratchBytes = 256 << 20;  // a longer prompt is taken in several blocks
constexpr int64_t kTasksPerThread = 8;        // experts get uneven numbers of tokens, so threads draw small tasks
constexpr int64_t kTaskRows = 192;            // their codes stay in cache while the panels pass by

enum Projection { kInner, kOuter };  // gate and up, then down

// Two packed matrices for each expert, in one buffer.
struct Experts {
  const char* packed;
  int64_t bytes;
  const int64_t* starts;
  int64_t count;

  const Matrix* matrix(int64_t expert, Projection projection) const {
    return reinterpret_cast<const Matrix*>(packed + starts[2 * expert + projection]);
  }

  bool holds(int64_t expert, Projection projection) const {
    const int64_t start = starts[2 * expert + projection];
    return 0 <= start && start < bytes && is_packed(matrix(expert, projection), bytes - start);
  }

  // Whether this expert is packed, and has the first one's shapes.
  bool is_sound(int64_t expert) const {
    for (Projection projection : {kInner, kOuter}) {
      if (!holds(expert, projection)) return false;
      const Matrix &own = *matrix(expert, projection), &first = *matrix(0, projection);
      if (own.rows != first.rows || own.columns != first.columns) return false;
    }
    return true;
  }
};

struct Routing {
  std::vector<int32_t> firsts;  // each expert's first row, and then the number of rows
  std::vector<int32_t> tokens;  // the token of each row
  std::vector<int32_t> rows;    // the row of each pair, or -1 if another rank holds its expert

  void sort(const int32_t* ids, int64_t pairs, int64_t slots, int64_t experts) {
    firsts.assign(experts + 2, 0);
    for (int64_t pair = 0; pair < pairs; pair++)
      if (ids[pair] >= 0) firsts[ids[pair] + 2]++;
    for (int64_t i = 2; i < experts + 2; i++) firsts[i] += firsts[i - 1];
    tokens.resize(firsts.back());
    rows.resize(pairs);
    // Each expert's entry is one place too far, and moves to the next expert's first row as its own are dealt.
    for (int64_t pair = 0; pair < pairs; pair++) {
      rows[pair] = ids[pair] < 0 ? -1 : firsts[ids[pair] + 1]++;
      if (rows[pair] >= 0) tokens[rows[pair]] = pair / slots;
    }
    firsts.pop_back();
  }
};

struct Task {
  const Matrix* matrix;
  Range rows, strips;
};

// `job` is that of every expert, but for its matrix.
void multiply_all(const Experts& experts, Projection projection, const Routing& routing, MultiplyJob job) {
  static thread_local std::vector<Task> own_tasks;
  std::vector<Task>& tasks = own_tasks;  // the other threads must see this thread's
  tasks.clear();
  const int64_t threads = thread_count(), panels = experts.matrix(0, projection)->panels;
  const int64_t pairs = routing.firsts.back();
  const int64_t task_size = 1 + pairs * panels / (threads * kTasksPerThread);  // in rows times panels
  const int64_t unit = pairs * panels < threads ? 1 : kPanelStrips;             // whole panels, if there are enough
  const int64_t units = panels * kPanelStrips / unit;
  for (int64_t expert = 0; expert < experts.count; expert++) {
    const int64_t last = routing.firsts[expert + 1];
    for (int64_t first = routing.firsts[expert]; first < last; first += kTaskRows) {
      const Range rows = {first, std::min(first + kTaskRows, last)};
      const int64_t parts = std::min(units, 1 + (rows.end - rows.begin) * units / task_size);
      for (int64_t part = 0; part < parts; part++) {
        const Range strips = {units * part / parts * unit, units * (part + 1) / parts * unit};
        tasks.push_back({experts.matrix(expert, projection), rows, strips});
      }
    }
  }
  std::atomic<size_t> next{0};
  parallel_for(std::min<int64_t>(threads, tasks.size()), 1, [&](int64_t, int64_t) {
    MultiplyJob own = job;
    for (size_t index = next++; index < tasks.size(); index = next++) {
      own.matrix = tasks[index].matrix;
      routines(*own.matrix).multiply(own, tasks[index].rows, tasks[index].strips);
    }
  });
}

template <class Value>
Value* room_for(std::vector<Value>& scratch, size_t count) {
  if (scratch.size() < count) scratch.resize(count);
  return scratch.data();
}

struct Block {
  Dtype dtype;
  const char* x;
  int64_t count;
  const int32_t* ids;
  const float* weights;
  int64_t slots;
  char* out;
};

void run_block(const Experts& experts, Activation activation, const Block& block) {
  static thread_local Routing routing;
  static thread_local std::vector<char> token_scratch;
  static thread_local std::vector<float> float_scratch;
  const Matrix *inner = experts.matrix(0, kInner), *outer = experts.matrix(0, kOuter);
  routing.sort(block.ids, block.count * block.slots, block.slots, experts.count);
  const int64_t rows = routing.firsts.back();
  const int64_t input_bytes = block.count * Token::bytes(inner->padded_columns());
  char* tokens = room_for(token_scratch, std::max(input_bytes, rows * Token::bytes(outer->padded_columns())));
  float* floats = room_for(float_scratch, rows * std::max(inner->rows, outer->rows));
  char* products = reinterpret_cast<char*>(floats);

  encode_all({inner, block.dtype, block.x, kNone, nullptr, 0, nullptr, nullptr, tokens}, block.count);
  multiply_all(experts, kInner, routing, {nullptr, kFloat32, tokens, nullptr, products, routing.tokens.data()});
  encode_all({outer, kFloat32, products, activation, nullptr, 0, nullptr, nullptr, tokens}, rows);
  multiply_all(experts, kOuter, routing, {nullptr, kFloat32, tokens, nullptr, products, nullptr});
  const MixJob mix = {floats, routing.rows.data(), block.weights, block.slots, outer->rows, block.dtype, block.out};
  parallel_for(block.count, 1 + kGrainValues / outer->rows,
               [&](int64_t begin, int64_t end) { routines(*outer).mix(mix, {begin, end}); });
}

}  // namespace

// out[token] = the sum over its slots of weights[token, slot] * expert(ids[token, slot])(x[token]).
// Returns 0, before it writes anything, unless the shapes fit and every id is -1 or that of an expert.
NANO_API int64_t nano_experts(const char* packed, int64_t bytes, const int64_t* starts, int64_t expert_count,
                              Activation activation, Dtype dtype, const char* x, int64_t count, int64_t width,
                              const int32_t* ids, const float* weights, int64_t slots, char* out) try {
  const Experts experts = {packed, bytes, starts, expert_count};
  if (expert_count < 1 || slots < 1 || !experts.is_sound(0)) return 0;
  const Matrix &inner = *experts.matrix(0, kInner), &outer = *experts.matrix(0, kOuter);
  if (width != inner.columns || width != outer.rows || inner.rows != outer.columns * input_parts(activation)) return 0;
  const auto is_usable = [&](int32_t id) { return id == -1 || (0 <= id && id < expert_count && experts.is_sound(id)); };
  if (!std::all_of(ids, ids + count * slots, is_usable)) return 0;

  const int64_t pair_bytes = std::max(inner.rows, outer.rows) * sizeof(float) + Token::bytes(outer.padded_columns());
  const int64_t block_tokens = std::max<int64_t>(1, kScratchBytes / (pair_bytes * slots));
  const int64_t row_bytes = width * size_of(dtype);
  for (int64_t first = 0; first < count; first += block_tokens) {
    const int64_t size = std::min(block_tokens, count - first), pair = first * slots;
    run_block(experts, activation,
              {dtype, x + first * row_bytes, size, ids + pair, weights + pair, slots, out + first * row_bytes});
  }
  return 1;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

}  // namespace nano
