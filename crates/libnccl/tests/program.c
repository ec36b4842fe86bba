// A program written against NVIDIA's nccl.h, whose buffers are on the host. Its argument names what to check.
#include <nccl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) \
  if (!(condition)) { fprintf(stderr, "line %d: %s: %s\n", __LINE__, #condition, ncclGetLastError(NULL)); exit(1); }
#define OK(call) CHECK((call) == ncclSuccess)
#define REFUSED(call, code, words) CHECK((call) == (code) && strstr(ncclGetLastError(NULL), words))

enum { RANKS = 3, COUNT = 70001 };
static int in[RANKS * COUNT], out[RANKS * COUNT];
// The processes share it.
static _Atomic int* connected;

static int value(int rank, int index) { return (rank + 1) * 1000 + index % 997; }
static int sum(int index) { return value(0, index) + value(1, index) + value(2, index); }

// Clears the output again, so that each call must write it.
#define EXPECT(count, expected) \
  for (int i = 0; i < (count); i++) CHECK(out[i] == (expected)); \
  memset(out, 0, sizeof out)

static void collectives(ncclComm_t comm, int rank) {
  for (int i = 0; i < RANKS * COUNT; i++) in[i] = value(rank, i);
  OK(ncclAllReduce(in, out, COUNT, ncclInt32, ncclSum, comm, NULL));
  EXPECT(COUNT, sum(i));
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  OK(ncclAllReduceConfig(in, out, COUNT, ncclInt32, ncclAvg, comm, NULL, &config));
  EXPECT(COUNT, sum(i) / RANKS);
  OK(ncclReduceScatter(in, out, COUNT, ncclInt32, ncclMax, comm, NULL));
  EXPECT(COUNT, value(2, rank * COUNT + i));
  OK(ncclReduce(in, rank == 1 ? out : NULL, COUNT, ncclInt32, ncclMin, 1, comm, NULL));
  EXPECT(COUNT, rank == 1 ? value(0, i) : 0);
  OK(ncclAllGather(in, out, COUNT, ncclInt32, comm, NULL));
  EXPECT(RANKS * COUNT, value(i / COUNT, i % COUNT));
  OK(ncclAlltoAll(in, out, COUNT, ncclInt32, comm, NULL));
  EXPECT(RANKS * COUNT, value(i / COUNT, rank * COUNT + i % COUNT));
  OK(ncclBroadcast(rank == 2 ? in : NULL, out, COUNT, ncclInt32, 2, comm, NULL));
  EXPECT(COUNT, value(2, i));
  memcpy(out, in, sizeof in);
  OK(ncclBcast(out, COUNT, ncclInt32, 1, comm, NULL));
  EXPECT(COUNT, value(1, i));
  OK(ncclGather(in, rank == 2 ? out : NULL, COUNT, ncclInt32, 2, comm, NULL));
  EXPECT(RANKS * COUNT, rank == 2 ? value(i / COUNT, i % COUNT) : 0);
  OK(ncclScatter(rank == 1 ? in : NULL, out, COUNT, ncclInt32, 1, comm, NULL));
  EXPECT(COUNT, value(1, rank * COUNT + i));

  double number = rank + 2, product;
  OK(ncclAllReduce(&number, &product, 1, ncclFloat64, ncclProd, comm, NULL));
  CHECK(product == 24);
  int scalar = -rank;
  ncclRedOp_t scaled;
  OK(ncclRedOpCreatePreMulSum(&scaled, &scalar, ncclInt32, ncclScalarHostImmediate, comm));
  OK(ncclAllReduce(in, out, COUNT, ncclInt32, scaled, comm, NULL));
  EXPECT(COUNT, -value(1, i) - 2 * value(2, i));
  OK(ncclRedOpDestroy(scaled, comm));
  REFUSED(ncclAllReduce(in, out, 1, ncclInt32, scaled, comm, NULL), ncclInvalidArgument, "not a reduction");
}

static void transfers(ncclComm_t comm, int rank) {
  // Rank 1 has no part in this one.
  if (rank == 0) OK(ncclSend(in, COUNT, ncclInt32, 2, comm, NULL));
  if (rank == 2) OK(ncclRecv(out, COUNT, ncclInt32, 0, comm, NULL));
  EXPECT(COUNT, rank == 2 ? value(0, i) : 0);
  OK(ncclGroupStart());
  for (int peer = 0; peer < RANKS; peer++) {
    OK(ncclGroupStart());
    OK(ncclRecv(out + peer * COUNT, COUNT, ncclInt32, peer, comm, NULL));
    OK(ncclSend(in + peer * COUNT, COUNT, ncclInt32, peer, comm, NULL));
    OK(ncclGroupEnd());
  }
  CHECK(out[0] == 0);
  OK(ncclGroupEnd());
  EXPECT(RANKS * COUNT, value(i / COUNT, rank * COUNT + i % COUNT));
  // In place, with each block landing across two that are being sent.
  memcpy(out, in, sizeof out);
  OK(ncclGroupStart());
  for (int peer = 0; peer < RANKS; peer++) {
    OK(ncclRecv(out + (RANKS - 1 - peer) * (COUNT - 9), COUNT - 9, ncclInt32, peer, comm, NULL));
    OK(ncclSend(out + peer * COUNT, COUNT - 9, ncclInt32, peer, comm, NULL));
  }
  OK(ncclGroupEnd());
  EXPECT(RANKS * (COUNT - 9), value(RANKS - 1 - i / (COUNT - 9), rank * COUNT + i % (COUNT - 9)));
}

static void splits(ncclComm_t comm, int rank) {
  ncclComm_t part;
  int number, ranks;
  OK(ncclCommSplit(comm, rank == 1 ? NCCL_SPLIT_NOCOLOR : 7, -rank, &part, NULL));
  CHECK((part == NULL) == (rank == 1));
  if (!part) return;
  OK(ncclCommUserRank(part, &number));
  OK(ncclCommCount(part, &ranks));
  CHECK(number == (rank == 0) && ranks == 2);
  OK(ncclAllGather(in, out, 1, ncclInt32, part, NULL));
  EXPECT(2, value(2 - 2 * i, 0));
  OK(ncclCommDestroy(part));
  REFUSED(ncclCommCount(part, &ranks), ncclInvalidArgument, "has been destroyed");
}

static void refusals(ncclComm_t comm) {
  ncclComm_t smaller;
  ncclRedOp_t op;
  ncclSimInfo_t estimate = NCCL_SIM_INFO_INITIALIZER;
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  config.maxCTAs = 1;
  REFUSED(ncclCommShrink(comm, NULL, 0, &smaller, NULL, 0), ncclInvalidUsage, "ncclCommShrink: collbench's libnccl does not have");
  REFUSED(ncclRedOpCreatePreMulSum(&op, in, ncclInt32, ncclScalarDevice, comm), ncclInvalidUsage, "scalars in GPU memory");
  REFUSED(ncclAllGatherConfig(in, out, 1, ncclInt32, comm, NULL, &config), ncclInvalidUsage, "a single call's own");
  REFUSED(ncclAllGather(in, out, 1, ncclNumTypes, comm, NULL), ncclInvalidArgument, "12 is not a data type");
  REFUSED(ncclAllGather(NULL, out, 1, ncclInt32, comm, NULL), ncclInvalidArgument, "a buffer is null");
  REFUSED(ncclBcast(in, 1, ncclInt32, RANKS, comm, NULL), ncclInvalidArgument, "root 3 is outside 0 to 2");
  REFUSED(ncclGroupEnd(), ncclInvalidUsage, "no group is open");
  OK(ncclGroupStart());
  OK(ncclAllGather(in, out, 1, ncclInt32, comm, NULL));
  REFUSED(ncclGroupSimulateEnd(&estimate), ncclInvalidUsage, "estimates");
  CHECK(out[0] == 0);
}

static void everything(ncclComm_t comm, int rank) {
  void *memory, *registration;
  ncclWindow_t window;
  refusals(comm);
  collectives(comm, rank);
  transfers(comm, rank);
  splits(comm, rank);
  OK(ncclMemAlloc(&memory, 64));
  OK(ncclCommRegister(comm, memory, 64, &registration));
  OK(ncclCommWindowRegister(comm, memory, 64, &window, NCCL_WIN_COLL_SYMMETRIC));
  OK(ncclAllReduce(in, memory, 16, ncclInt32, ncclSum, comm, NULL));
  CHECK(((int*)memory)[15] == sum(15));
  OK(ncclCommWindowDeregister(comm, window));
  OK(ncclCommDeregister(comm, registration));
  OK(ncclMemFree(memory));
  OK(ncclCommFinalize(comm));
  OK(ncclCommDestroy(comm));
}

// The root's call ends while its last messages are still with its proxy.
static void leaving(ncclComm_t comm, int rank) {
  enum { LONG = 4 << 20 };
  int* data = malloc(LONG * sizeof(int));
  for (int turn = 0; turn < 12; turn++) {
    ncclComm_t part;
    OK(ncclCommSplit(comm, 0, rank, &part, NULL));
    for (int i = 0; i < LONG; i++) data[i] = rank == 1 ? i + turn : -1;
    OK(ncclBcast(data, LONG, ncclInt32, 1, part, NULL));
    OK(ncclCommDestroy(part));
    for (int i = 0; i < LONG; i++) CHECK(data[i] == i + turn);
  }
  OK(ncclCommDestroy(comm));
}

// An abort would also fail a slower rank's earlier call.
static void connect_all(ncclComm_t comm) {
  OK(ncclAllReduce(in, out, 4, ncclInt32, ncclSum, comm, NULL));
  for (++*connected; *connected < RANKS;) usleep(100);
}

static void mismatch(ncclComm_t comm, int rank) {
  ncclResult_t later;
  connect_all(comm);
  REFUSED(ncclAllReduce(in, out, 4, rank == 1 ? ncclFloat32 : ncclInt32, ncclSum, comm, NULL), ncclSystemError,
          "rank 1 has allreduce of 4 f32 with sum");
  OK(ncclCommGetAsyncError(comm, &later));
  CHECK(later == ncclSystemError && strstr(ncclGetLastError(comm), "the ranks disagree on collective 1"));
  OK(ncclCommAbort(comm));
}

static void* abort_soon(void* comm) {
  usleep(200000);
  OK(ncclCommAbort(comm));
  return NULL;
}

// Rank 2 never makes the call, and another thread of rank 0 ends it.
static void aborted(ncclComm_t comm, int rank) {
  pthread_t thread;
  ncclResult_t later = ncclSuccess;
  connect_all(comm);
  if (rank == 0) pthread_create(&thread, NULL, abort_soon, comm);
  if (rank != 2) CHECK(ncclAllReduce(in, out, 4, ncclInt32, ncclSum, comm, NULL) == ncclSystemError);
  if (rank == 0) pthread_join(thread, NULL);
  while (rank != 0 && later == ncclSuccess) OK(ncclCommGetAsyncError(comm, &later));
}

// Prints sums that depend on the order of their terms.
static void order(ncclComm_t comm, int rank) {
  float terms[RANKS * 4], sums[RANKS * 4];
  for (int i = 0; i < RANKS * 4; i++) terms[i] = (float[]){1e8f, -1e8f, 1}[rank];
  OK(ncclAllReduce(terms, sums, RANKS * 4, ncclFloat32, ncclSum, comm, NULL));
  for (int i = 0; rank == 0 && i < RANKS * 4; i += 4) printf("%g ", sums[i]);
  OK(ncclCommDestroy(comm));
}

static void in_processes(void (*work)(ncclComm_t, int)) {
  ncclUniqueId id;
  ncclComm_t comm;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  int rank = 0, status;
  connected = mmap(NULL, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  OK(ncclGetUniqueId(&id));
  for (int other = 1; other < RANKS && rank == 0; other++) rank = fork() == 0 ? other : 0;
  alarm(120);
  OK(rank == 0 ? ncclCommInitRank(&comm, RANKS, id, rank)
     : rank == 1 ? ncclCommInitRankConfig(&comm, RANKS, id, rank, &config)
                 : ncclCommInitRankScalable(&comm, RANKS, rank, 1, &id, &config));
  work(comm, rank);
  while (rank == 0 && wait(&status) > 0) CHECK(status == 0);
}

static void in_one_thread(void) {
  ncclComm_t comms[RANKS];
  int numbers[RANKS];
  alarm(120);
  OK(ncclCommInitAll(comms, RANKS, NULL));
  for (int turn = 0; turn < 2; turn++) {
    OK(ncclGroupStart());
    for (int rank = 0; rank < RANKS; rank++) {
      numbers[rank] = rank + turn;
      OK(ncclAllReduce(numbers + rank, numbers + rank, 1, ncclInt32, ncclSum, comms[rank], NULL));
    }
    OK(ncclGroupEnd());
    for (int rank = 0; rank < RANKS; rank++) CHECK(numbers[rank] == 3 + 3 * turn);
  }
  for (int rank = 0; rank < RANKS; rank++) OK(ncclCommDestroy(comms[rank]));
}

int main(int count, char** arguments) {
  int version;
  OK(ncclGetVersion(&version));
  CHECK(count == 2 && version / 100 == NCCL_VERSION_CODE / 100);
  if (!strcmp(arguments[1], "everything")) in_processes(everything);
  else if (!strcmp(arguments[1], "leaving")) in_processes(leaving);
  else if (!strcmp(arguments[1], "mismatch")) in_processes(mismatch);
  else if (!strcmp(arguments[1], "abort")) in_processes(aborted);
  else if (!strcmp(arguments[1], "order")) in_processes(order);
  else in_one_thread();
}
