// Rotates whole rows, as `rotate_and_mix` in numerics/rotation.py does. Included once for each instruction set.

void rotate_stream(const StreamJob& job, Range tokens) {
  const int64_t columns = job.blocks * kRotationBlock;
  float* row = scratch_rows(columns);
  for (int64_t index = tokens.begin; index < tokens.end; index++) {
    memcpy(row, job.x + index * columns, columns * sizeof(float));
    rotate(row, columns);
    for (int64_t to = 0; to < job.blocks; to++) {
      float sums[kRotationBlock] = {};
      for (int64_t from = 0; from < job.blocks; from++)
        for (int i = 0; i < kRotationBlock; i++) sums[i] += job.mixer[to * job.blocks + from] * row[from * kRotationBlock + i];
      memcpy(job.out + index * columns + to * kRotationBlock, sums, sizeof sums);
    }
  }
}
