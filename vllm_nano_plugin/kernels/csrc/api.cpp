// The C entry points that compute, and how their work is shared between threads.
// Each returns 0 unless it is given a packed matrix and that matrix's shapes, before it writes anything.
#include <cpuid.h>

#include "nano.h"

namespace nano {
namespace {

// torch's stable C functions, handed over by the caller so that nothing links against torch.
int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, Body body, void* context);
int32_t (*torch_get_num_threads)(uint32_t* count);

constexpr int64_t kMemoryBoundTokens = 6;  // up to here a panel costs its bytes, beyond it its rows

// The first panel of share `share` out of `shares`.
int64_t share_start(const Matrix& matrix, int64_t share, int64_t shares, bool by_bytes) {
  if (!by_bytes) return matrix.panels * share / shares;
  const int64_t *first = matrix.offsets(), *last = first + matrix.panels;
  return std::lower_bound(first, last, *first + (*last - *first) * share / shares) - first;
}

void multiply(const MultiplyJob& job, int64_t count) {
  const Matrix& matrix = *job.matrix;
  const int64_t threads = thread_count();
  // Threads share the panels, and the tokens too when there are more threads than panels.
  const int64_t panel_shares = std::min<int64_t>(threads, matrix.panels), token_shares = threads / panel_shares;
  const bool by_bytes = matrix.reordered && count <= kMemoryBoundTokens;
  parallel_for(panel_shares * token_shares, 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; task++) {
      const int64_t share = task % panel_shares, part = task / panel_shares;
      const Range panels = {share_start(matrix, share, panel_shares, by_bytes),
                            share_start(matrix, share + 1, panel_shares, by_bytes)};
      const int64_t last = count * (part + 1) / token_shares;
      for (int64_t first = count * part / token_shares; first < last; first += kBlockTokens)
        routines(matrix).multiply(job, {first, std::min(first + kBlockTokens, last)}, panels);
    }
  });
}

bool leaf7_has(unsigned subleaf, unsigned eax_bits) {
  unsigned eax = 0, ebx, ecx, edx;
  return __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx) && (eax & eax_bits) == eax_bits;
}

}  // namespace

const Routines& routines(const Matrix& matrix) {
  static const Routines* const by_isa[] = {&kAvx2Routines, &kAvxVnniRoutines, &kAvx512VnniRoutines, &kAvx512Routines};
  return *by_isa[matrix.isa];
}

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
  torch_parallel_for(0, count, grain, body, context);
}

NANO_API void nano_use_threads(decltype(torch_parallel_for) run, decltype(torch_get_num_threads) count) {
  torch_parallel_for = run;
  torch_get_num_threads = count;
}

NANO_API int64_t nano_supports(IsaId isa) {
  if (!__builtin_cpu_supports("avx2")) return 0;
  if (isa == kAvxVnni) return leaf7_has(1, 1u << 4);
  if (isa == kAvx2) return 1;
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512dq") && (isa == kAvx512 || __builtin_cpu_supports("avx512vnni"));
}

NANO_API int64_t nano_token_bytes(int64_t columns) { return Token::bytes(round_up(columns, kGroupColumns)); }

// out = x @ W.T + bias, or silu(a) * b in place of x when `width` is twice the matrix's.
NANO_API int64_t nano_linear(const Matrix* matrix, int64_t bytes, Dtype dtype, const char* x, int64_t count,
                             int64_t width, int64_t gated, const char* bias, char* out, int64_t rows) {
  if (!is_packed(matrix, bytes)) return 0;
  if (rows != matrix->rows || width != matrix->columns * (gated ? 2 : 1)) return 0;
  static thread_local std::vector<char> tokens;
  const size_t needed = std::min(count, kBlockTokens) * Token::bytes(matrix->padded_columns());
  if (tokens.size() < needed) tokens.resize(needed);
  for (int64_t first = 0; first < count; first += kBlockTokens) {
    const int64_t size = std::min(kBlockTokens, count - first), element = size_of(dtype);
    const char* block = x + first * width * element;
    encode_all({matrix, dtype, block, gated ? kSiluGate : kNone, nullptr, 0, nullptr, nullptr, tokens.data()}, size);
    multiply({matrix, dtype, tokens.data(), bias, out + first * rows * element}, size);
  }
  return 1;
}

// tokens = RMSNorm(x + residual), rounded as `matrix` wants; new_residual = x + residual.
NANO_API int64_t nano_norm_encode(const Matrix* matrix, int64_t bytes, Dtype dtype, const char* x, int64_t count,
                                  int64_t width, const char* gamma, double epsilon, const char* residual,
                                  char* new_residual, char* tokens, int64_t token_bytes) {
  if (!is_packed(matrix, bytes)) return 0;
  if (width != matrix->columns || token_bytes != Token::bytes(matrix->padded_columns())) return 0;
  encode_all({matrix, dtype, x, kNone, gamma, static_cast<float>(epsilon), residual, new_residual, tokens}, count);
  return 1;
}

// out = tokens @ W.T + bias.
NANO_API int64_t nano_multiply(const Matrix* matrix, int64_t bytes, Dtype dtype, char* tokens, int64_t count,
                               int64_t width, const char* bias, char* out, int64_t rows) {
  if (!is_packed(matrix, bytes)) return 0;
  if (rows != matrix->rows || width != Token::bytes(matrix->padded_columns())) return 0;
  multiply({matrix, dtype, tokens, bias, out}, count);
  return 1;
}

}  // namespace nano
