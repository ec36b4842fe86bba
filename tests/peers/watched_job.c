// A job without a GPU, which tells the plugin in NCCL_PROFILER_PLUGIN what NCCL would. Its ranks are processes that
// never talk, so every GPU time is exact.
//
//   watched_job RANKS FIRST COUNT ACTION...     runs ranks FIRST to FIRST + COUNT - 1, which do the actions in order
//
// steps=N    N steps: all-reduce on all ranks (100 us), all-gather in pairs (50 us), all-to-all (30 us)
// late=R     from now on, the others wait 20 ms for rank R in each all-reduce
// burst=N    N all-reduces as fast as can be
// batch=N    N all-reduces in one launch (120 us)
// sizes=N    a broadcast of each of N powers of two, and N further communicators
// skip=R     the others begin an all-reduce, and do not end it
// swap=R     the same, but R begins an all-gather
// inside     all begin it
// chain=R    R's partner waits for R in their pair, and the others for both on all ranks
// pipe=R     every rank above R waits for a message from the one below
// die=R      R is killed, before it has told of its last calls
// resume     all end the call that they are in. Those that skipped it make it now
// abort      all end the call that they are in, and drop their communicators
// mark=FILE  rank FIRST makes the file
// until=FILE waits for it
// exit=CODE
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { GROUP = 1, COLL = 2, P2P = 4, PROXY_OP = 8, PROXY_STEP = 16, KERNEL = 64, KERNEL_STOP = 22, CHANNELS = 2 };
enum { LONGEST_WAIT_S = 60 };

typedef struct {
  uint8_t type;
  void *parent;
  int rank;
  union {
    struct { uint64_t sequence; const char *function; void *in, *out; size_t count; int root; const char *dtype;
             uint8_t channels, warps; const char *algorithm, *protocol; } coll;
    struct { const char *function; void *buffer; const char *dtype; size_t count; int peer; uint8_t channels; } p2p;
    struct { pid_t pid; uint8_t channel; int peer, steps, chunk, is_send; } proxy;
    struct { uint8_t channel; uint64_t ns; } kernel;
  };
} Event;

static struct {
  const char *name;
  int (*init)(void **, int *, const char *, uint64_t, int, int, int, void *);
  int (*start)(void *, void **, Event *);
  int (*stop)(void *);
  int (*record)(void *, int, uint64_t *);
  int (*finalize)(void *);
} *plugin;

static int mask, first_mask, ranks, rank, late = -1;
static void *library, *all, *pair, *kernels[CHANNELS];
static uint64_t gpu_ns = 1000000000;

static void *start(void *comm, Event event) {
  void *handle = NULL;
  // NCCL misreports kernels once the mask has changed.
  if (mask != first_mask) abort();
  if (mask & event.type) plugin->start(comm, &handle, &event);
  return handle;
}

static void stop(void *handle) {
  if (handle) plugin->stop(handle);
}

static void *join(uint64_t hash, int size, int position) {
  void *comm = NULL;
  plugin->init(&comm, &mask, NULL, hash, 1, size, position, NULL);
  if (!first_mask) first_mask = mask;
  return comm;
}

// The second channel starts later and ends later, so that neither alone has the call's time.
static void begin(void *comm, void *call) {
  for (int at = 0; at < CHANNELS; at++) kernels[at] = start(comm, (Event){KERNEL, call, .kernel = {at, gpu_ns + 1000 * at}});
}

static void end(uint64_t us) {
  gpu_ns += 1000 * us;
  for (int at = 0; at < CHANNELS; at++) {
    if (kernels[at]) plugin->record(kernels[at], KERNEL_STOP, &(uint64_t){gpu_ns - 1000 * !at});
    stop(kernels[at]), kernels[at] = NULL;
  }
}

// Its own stop comes before its kernels.
static void *issue(void *comm, void *group, const char *function, const char *dtype, size_t count) {
  void *call = start(comm, (Event){COLL, group, .coll = {0, function, 0, 0, count, 0, dtype, CHANNELS, 16, "RING", "SIMPLE"}});
  return stop(call), call;
}

static void *collective(void *comm, const char *function, const char *dtype, size_t count) {
  void *group = start(comm, (Event){GROUP}), *call = issue(comm, group, function, dtype, count);
  stop(group), begin(comm, call);
  return call;
}

// Each call gets the whole launch's times, and the plugin hears of their ends in different rounds.
static void batch(int count) {
  void *group = start(all, (Event){GROUP}), *calls[count];
  for (int at = 0; at < count; at++) calls[at] = issue(all, group, "AllReduce", "ncclFloat32", 1024);
  stop(group);
  void *begun[count][CHANNELS];
  for (int at = 0; at < count; at++) begin(all, calls[at]), memcpy(begun[at], kernels, sizeof kernels);
  gpu_ns += 120000;
  for (int at = 0; at < count; at++) memcpy(kernels, begun[at], sizeof kernels), end(0), usleep(60000);
}

static void *all_reduce(void) { return collective(all, "AllReduce", "ncclBfloat16", 3 << 19); }
static void all_gather(void *comm) { collective(comm, "AllGather", "ncclInt8", 1 << 20); }

static void *message(void *group, const char *function, int peer) {
  void *call = start(all, (Event){P2P, group, .p2p = {function, 0, "ncclFloat32", 1024, peer, 77}});
  return stop(call), call;
}

static void send_between_nodes(void *call) {
  void *link = start(all, (Event){PROXY_OP, call, .proxy = {getpid(), 0, 1, 1, 4096, 1}});
  void *step = start(all, (Event){PROXY_STEP, link});
  if (step) plugin->record(step, 9, &(uint64_t){4096});
  stop(step), stop(link);
}

static void step(void) {
  usleep(2000);
  send_between_nodes(all_reduce()), end(late >= 0 && late != rank ? 20100 : 100);
  all_gather(pair), end(50);
  void *group = start(all, (Event){GROUP}), *call = NULL;
  for (int peer = 0; peer < ranks; peer++) message(group, "Send", peer), call = message(group, "Recv", peer);
  stop(group);
  begin(all, call), end(30);
}

static void act(const char *action, int is_first) {
  const char *text = strchr(action, '=') ? strchr(action, '=') + 1 : "";
  int number = atoi(text);
#define IS(name) (!strncmp(action, name, strlen(name)))
  if (IS("steps")) for (int at = 0; at < number; at++) step();
  else if (IS("late")) late = number;
  else if (IS("burst")) for (int at = 0; at < number; at++) all_reduce(), end(100);
  else if (IS("batch")) batch(number);
  else if (IS("sizes")) for (int at = 0; at < number; at++) {
    collective(all, "Broadcast", "ncclInt8", (size_t)1 << at), end(10);
    collective(join(0x1000 + at, ranks, rank), "AllReduce", "ncclFloat32", 1), end(10);
  }
  else if (IS("skip")) { if (rank != number) all_reduce(); }
  else if (IS("swap")) rank == number ? all_gather(all) : (void)all_reduce();
  else if (IS("inside")) all_reduce();
  else if (IS("chain")) { if (rank != number) (rank ^ 1) == number ? all_gather(pair) : (void)all_reduce(); }
  else if (IS("pipe")) {
    if (rank <= number) return;
    void *group = start(all, (Event){GROUP}), *call = message(group, "Recv", rank - 1);
    stop(group), begin(all, call);
  }
  else if (IS("die")) { if (rank == number) raise(SIGKILL); }
  else if (IS("resume")) { if (!kernels[0]) all_reduce(); end(100); }
  else if (IS("abort")) end(100), plugin->finalize(pair), plugin->finalize(all), dlclose(library), usleep(200000);
  else if (IS("mark")) { if (is_first) fclose(fopen(text, "w")); }
  else if (IS("until")) for (int at = 0; access(text, F_OK); at++) at < 100 * LONGEST_WAIT_S ? usleep(10000) : _exit(99);
  else if (IS("exit")) exit(number);
  else abort();
}

int main(int count, char **words) {
  int first = atoi(words[2]), code = 0, status;
  ranks = atoi(words[1]);
  for (rank = first; rank < first + atoi(words[3]); rank++) {
    if (fork()) continue;
    library = dlopen(getenv("NCCL_PROFILER_PLUGIN"), RTLD_NOW);
    if (!library || !(plugin = dlsym(library, "ncclProfiler_v4"))) return 98;
    // The smaller one comes first, so a rank's first position is not its rank.
    pair = join(0xb0 + rank / 2, 2, rank % 2), all = join(0xa0, ranks, rank);
    for (int at = 4; at < count; at++) act(words[at], rank == first);
    return 0;
  }
  while (wait(&status) > 0) if (status) code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  return code;
}
