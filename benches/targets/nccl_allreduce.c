// Times NCCL's float all-reduce with none of collbench's code: RANKS threads on one GPU, each replaying a graph.
//
//     nccl_allreduce RANKS BYTES...
//
// It prints the microseconds for each size. The environment chooses the algorithm, the protocol and the channels.
#include <cuda_runtime.h>
#include <nccl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { MAX_RANKS = 8, REPLAYS = 5 };

#define CHECK(call) \
  do { \
    int code = (call); \
    if (code) exit(fprintf(stderr, "%s failed with code %d\n", #call, code) > 0); \
  } while (0)

typedef struct {
  ncclComm_t communicator;
  cudaStream_t stream;
  void *input, *output;
  float replays_ms[REPLAYS];
} Rank;

static pthread_barrier_t barrier;
static size_t size_bytes;
static int operations;

static void* measure(void* argument) {
  Rank* rank = argument;
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  cudaEvent_t ends[REPLAYS + 1];
  for (int i = 0; i <= REPLAYS; i++) CHECK(cudaEventCreate(&ends[i]));
  CHECK(cudaStreamBeginCapture(rank->stream, cudaStreamCaptureModeRelaxed));
  for (int i = 0; i < operations; i++) {
    CHECK(ncclAllReduce(rank->input, rank->output, size_bytes / sizeof(float), ncclFloat, ncclSum, rank->communicator, rank->stream));
  }
  CHECK(cudaStreamEndCapture(rank->stream, &graph));
  CHECK(cudaGraphInstantiate(&executable, graph, 0));
  CHECK(cudaGraphUpload(executable, rank->stream));
  // Making a graph may wait for running kernels, which would be waiting for this rank's.
  pthread_barrier_wait(&barrier);
  // The first replay warms up, and lines the ranks up.
  for (int i = 0; i <= REPLAYS; i++) {
    CHECK(cudaGraphLaunch(executable, rank->stream));
    CHECK(cudaEventRecord(ends[i], rank->stream));
  }
  CHECK(cudaStreamSynchronize(rank->stream));
  for (int i = 0; i < REPLAYS; i++) CHECK(cudaEventElapsedTime(&rank->replays_ms[i], ends[i], ends[i + 1]));
  return NULL;
}

static int ascending(const void* first, const void* second) {
  return (*(const float*)first > *(const float*)second) - (*(const float*)first < *(const float*)second);
}

// The median replay of the slowest rank.
static double time_us(Rank* ranks, int count) {
  pthread_t threads[MAX_RANKS];
  float slowest_ms = 0;
  for (int i = 0; i < count; i++) CHECK(pthread_create(&threads[i], NULL, measure, &ranks[i]));
  for (int i = 0; i < count; i++) {
    CHECK(pthread_join(threads[i], NULL));
    qsort(ranks[i].replays_ms, REPLAYS, sizeof(float), ascending);
    if (ranks[i].replays_ms[REPLAYS / 2] > slowest_ms) slowest_ms = ranks[i].replays_ms[REPLAYS / 2];
  }
  return 1000.0 * slowest_ms / operations;
}

int main(int argc, char** argv) {
  const int count = argc > 2 ? atoi(argv[1]) : 0;
  if (count < 2 || count > MAX_RANKS) return fprintf(stderr, "usage: nccl_allreduce RANKS BYTES..., for 2 to 8 ranks\n") > 0;
  size_t largest_bytes = 0;
  for (int i = 2; i < argc; i++) {
    if (strtoull(argv[i], NULL, 10) > largest_bytes) largest_bytes = strtoull(argv[i], NULL, 10);
  }
  Rank ranks[MAX_RANKS];
  ncclComm_t communicators[MAX_RANKS];
  const int devices[MAX_RANKS] = {0};
  CHECK(ncclCommInitAll(communicators, count, devices));
  for (int i = 0; i < count; i++) {
    ranks[i].communicator = communicators[i];
    CHECK(cudaStreamCreateWithFlags(&ranks[i].stream, cudaStreamNonBlocking));
    CHECK(cudaMalloc(&ranks[i].input, largest_bytes));
    CHECK(cudaMalloc(&ranks[i].output, largest_bytes));
    CHECK(cudaMemset(ranks[i].input, 0x3f, largest_bytes));
  }
  CHECK(cudaDeviceSynchronize());
  CHECK(pthread_barrier_init(&barrier, NULL, count));
  for (int i = 2; i < argc; i++) {
    size_bytes = strtoull(argv[i], NULL, 10);
    operations = size_bytes > (4 << 20) ? 5 : 50;
    printf("%.2f\n", time_us(ranks, count));
  }
  // NCCL would wait at exit for the graphs that still hold its communicators.
  fflush(stdout);
  _Exit(0);
}
