// Rotates whole rows, as `rotate_and_mix` in numerics/rotation.py does. Included once for each instruction set.

void rotate_stream(const StreamJob& job, Range tokens) {
  const int64_t columns = job.blocks * kRotationBlock;
  float *row = scratch_rows(columns), *mixed = row + columns;
  for (int64_t index = tokens.begin; index < tokens.end; index++) {
    load_floats(job.x + index * columns * size_of(job.dtype), job.dtype, columns, row);
    rotate(row, columns);
    for (int64_t to = 0; to < job.blocks; to++) {
      float sums[kRotationBlock] = {};
      for (int64_t from = 0; from < job.blocks; from++)
        for (int i = 0; i < kRotationBlock; i++) sums[i] += job.mixer[to * job.blocks + from] * row[from * kRotationBlock + i];
      memcpy(mixed + to * kRotationBlock, sums, sizeof sums);
    }
    store_floats(mixed, columns, job.out_dtype, job.out + index * columns * size_of(job.out_dtype));
  }
}
