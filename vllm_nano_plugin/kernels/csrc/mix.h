// Adds up the results of a token's experts. Included once for each instruction set.

void mix(const MixJob& job, Range tokens) {
  constexpr int64_t kPiece = 256;
  for (int64_t token = tokens.begin; token < tokens.end; token++) {
    for (int64_t first = 0; first < job.columns; first += kPiece) {
      const int64_t size = job.columns - first < kPiece ? job.columns - first : kPiece;
      alignas(kCacheLine) float total[kPiece] = {};
      // In the order of the slots, which no thread and no other token can change.
      for (int64_t slot = token * job.slots; slot < (token + 1) * job.slots; slot++) {
        if (job.rows[slot] < 0) continue;
        const float* __restrict result = job.results + job.rows[slot] * job.columns + first;
        for (int64_t i = 0; i < size; i++) total[i] += job.weights[slot] * result[i];
      }
      store_floats(total, size, job.dtype, job.out + (token * job.columns + first) * size_of(job.dtype));
    }
  }
}
