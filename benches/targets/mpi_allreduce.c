// Times MPI_Allreduce as a sweep times a cell: out-of-place float sums on rotating buffers, in batches, on the
// slowest rank. It prints the median microseconds of one operation, and fails if a sum is wrong.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { SAMPLES = 15, MAX_SETS = 4, CACHE_BYTES = 128 << 20, MAX_BATCH = 64 };

static int by_value(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

int main(int argc, char **argv) {
  int rank, ranks, wrong = 0;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  const size_t bytes = strtoull(argv[1], NULL, 10), count = bytes / sizeof(float);
  const int is_small = 2 * bytes * ranks * MAX_SETS <= CACHE_BYTES;
  const int sets = is_small ? MAX_SETS : 1, batch = is_small ? MAX_BATCH : 1;
  float *inputs = malloc(sets * bytes), *outputs = malloc(sets * bytes);
  for (size_t at = 0; at < sets * count; at++) inputs[at] = at % 251, outputs[at] = -1;

  double samples_us[1 + SAMPLES];
  for (int sample = 0; sample <= SAMPLES; sample++) {
    MPI_Barrier(MPI_COMM_WORLD);
    const double began = MPI_Wtime();
    for (int operation = 0; operation < batch; operation++) {
      const size_t first = operation % sets * count;
      MPI_Allreduce(inputs + first, outputs + first, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    }
    const double own_us = (MPI_Wtime() - began) * 1e6 / batch;
    MPI_Allreduce(&own_us, samples_us + sample, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  }
  for (size_t at = 0; at < sets * count; at++) wrong |= outputs[at] != ranks * inputs[at];
  // The first sample is the warm-up.
  qsort(samples_us + 1, SAMPLES, sizeof(double), by_value);
  if (rank == 0) printf("%f\n", samples_us[1 + SAMPLES / 2]);
  MPI_Finalize();
  return wrong;
}
