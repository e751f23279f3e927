// The C entry points that compute, and how their work is shared between threads.
// Each returns 0 unless it is given a packed matrix and that matrix's shapes, before it writes anything.
// It returns kOutOfMemory if its output is not whole.
#include "shares.h"

namespace nano {
namespace {

// torch's stable C functions, handed over by the caller so that nothing links against torch.
int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, Body body, void* context);
int32_t (*torch_get_num_threads)(uint32_t* count);

constexpr int64_t kBlockBytes = 512 << 10;  // of codes, which stay in cache while the panels pass by

void multiply(const MultiplyJob& job, int64_t count) {
  const Matrix& matrix = *job.matrix;
  const Shares shares(matrix, count, thread_count());
  const int64_t block_tokens = std::max(kPanelStrips * kShareTokens, kBlockBytes / matrix.padded_columns());
  const auto by_blocks = [&](Range tokens, Range strips) {
    const int64_t size = tokens.end - tokens.begin, blocks = round_up(size, block_tokens) / block_tokens;
    for (int64_t block = 0; block < blocks; block++)
      routines(matrix).multiply(job, {tokens.begin + size * block / blocks, tokens.begin + size * (block + 1) / blocks}, strips);
  };
  parallel_for(shares.count(), 1, [&](int64_t begin, int64_t end) {
    for (int64_t share = begin; share < end; share++) shares.run(share, by_blocks);
  });
}

}  // namespace

void encode_all(const EncodeJob& job, int64_t count) {
  parallel_for(count, 1 + kGrainValues / job.matrix->columns,
               [&](int64_t begin, int64_t end) { routines(*job.matrix).encode(job, {begin, end}); });
}

int64_t thread_count() {
  uint32_t threads = 1;
  torch_get_num_threads(&threads);
  return threads;
}

void run_parallel(int64_t count, int64_t grain, Body body, void* context) {
  if (count <= grain) return body(0, count, context);
  // torch turns what a thread throws into a status, and a body throws only for lack of memory.
  if (torch_parallel_for(0, count, grain, body, context) != 0) throw std::bad_alloc();
}

NANO_API void nano_use_threads(decltype(torch_parallel_for) run, decltype(torch_get_num_threads) count) {
  torch_parallel_for = run;
  torch_get_num_threads = count;
}

NANO_API int64_t nano_token_bytes(int64_t columns) { return Token::bytes(round_up(columns, kGroupColumns)); }

// out = x @ W.T + bias, or silu(a) * b in place of x when `width` is twice the matrix's. `bias` has `out_dtype`.
NANO_API int64_t nano_linear(const Matrix* matrix, int64_t bytes, Dtype dtype, const char* x, int64_t count,
                             int64_t width, int64_t gated, Dtype out_dtype, const char* bias, char* out, int64_t rows) try {
  if (!is_packed(matrix, bytes)) return 0;
  if (rows != matrix->rows || width != matrix->columns * (gated ? 2 : 1)) return 0;
  static thread_local std::vector<char> tokens;
  const size_t needed = std::min(count, kBlockTokens) * Token::bytes(matrix->padded_columns());
  if (tokens.size() < needed) tokens.resize(needed);
  for (int64_t first = 0; first < count; first += kBlockTokens) {
    const int64_t size = std::min(kBlockTokens, count - first);
    const char* block = x + first * width * size_of(dtype);
    encode_all({matrix, dtype, block, gated ? kSiluGate : kNone, nullptr, 0, nullptr, nullptr, tokens.data()}, size);
    multiply({matrix, out_dtype, tokens.data(), bias, out + first * rows * size_of(out_dtype)}, size);
  }
  return 1;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

// tokens = RMSNorm(x + residual), rounded as `matrix` wants; new_residual = x + residual.
NANO_API int64_t nano_norm_encode(const Matrix* matrix, int64_t bytes, Dtype dtype, const char* x, int64_t count,
                                  int64_t width, const char* gamma, double epsilon, const char* residual,
                                  char* new_residual, char* tokens, int64_t token_bytes) try {
  if (!is_packed(matrix, bytes)) return 0;
  if (width != matrix->columns || token_bytes != Token::bytes(matrix->padded_columns())) return 0;
  encode_all({matrix, dtype, x, kNone, gamma, static_cast<float>(epsilon), residual, new_residual, tokens}, count);
  return 1;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

// out = tokens @ W.T + bias.
NANO_API int64_t nano_multiply(const Matrix* matrix, int64_t bytes, Dtype dtype, char* tokens, int64_t count,
                               int64_t width, const char* bias, char* out, int64_t rows) try {
  if (!is_packed(matrix, bytes)) return 0;
  if (rows != matrix->rows || width != Token::bytes(matrix->padded_columns())) return 0;
  multiply({matrix, dtype, tokens, bias, out}, count);
  return 1;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

// out = RMSNorm(x + residual) over each head of each token; new_residual = x + residual.
NANO_API int64_t nano_norm(IsaId isa, Dtype dtype, const char* x, int64_t count, int64_t token_stride, int64_t heads,
                           int64_t columns, const char* gamma, double epsilon, const char* residual,
                           char* new_residual, char* out) try {
  if (columns < 1 || heads < 1) return 0;
  const NormJob job = {dtype, x, token_stride, heads, columns, gamma, static_cast<float>(epsilon), residual, new_residual, out};
  parallel_for(count * heads, 1 + kGrainValues / columns,
               [&](int64_t begin, int64_t end) { routines(isa).normalize(job, {begin, end}); });
  return 1;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

NANO_API int64_t nano_rotate_stream(IsaId isa, const float* x, int64_t count, int64_t blocks, const float* mixer,
                                    float* out) try {
  if (blocks < 1) return 0;
  const StreamJob job = {x, blocks, mixer, out};
  parallel_for(count, 1 + kGrainValues / (blocks * kRotationBlock),
               [&](int64_t begin, int64_t end) { routines(isa).rotate_stream(job, {begin, end}); });
  return 1;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

}  // namespace nano
