// A stand-in for libnccl that runs on host memory, so that the NCCL engine can be tested without a GPU.
//
// It reads its settings, chooses and calls both plugins in the way that release VERSION does. Every call has
// finished when it returns. Ranks meet in a shared file, and each pair has a pipe of bytes in it.
// Over 8 ranks, each has one slot for all to read instead, which serves single small collectives.
// STAND_IN_FAULT=hang|crash|error|wrong|deaf strikes the last rank in calls of STAND_IN_FAULT_BYTES.
// With STAND_IN_SLOW_RING_LL, its own choice for small sizes is a bad one. STAND_IN_DELAYS gives every call 10 ms, and
// names by their entries in the table of costs the pairs that take 40: `3:0:4096` is ring LL up to 4 KiB.
// With STAND_IN_FAST_WINDOWS, calls take 4 ms on symmetric buffers and 12 on others.
// With STAND_IN_HICCUP, each rank's first 9 calls of that many bytes take 200 ms more.
// STAND_IN_SHARP has it report calls as on SHARP. STAND_IN_ONE_DOMAIN makes all hosts one NVLink domain.
// STAND_IN_VENDOR names a tuner that it loads unless NCCL_TUNER_PLUGIN names another, as a network plugin may.
// The file STAND_IN_LOG gets the count and the output's address of each of rank 0's all-reduces.
// With STAND_IN_MOST_COMMUNICATORS, it makes no more than that many for the workers of one sweep that are alive.
// With STAND_IN_CONNECT_MS, an algorithm's first call of 1 KiB or more on a communicator takes that much longer.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { MAX_RANKS = 16384, SLOT_BYTES = 32 << 10 };
enum { PIPED_RANKS = 8, MAX_CALLS = 256, PIPE_BYTES = 4 << 20, OWN_CHANNELS = 4, BYTES_PER_CHANNEL = 4096 };
enum { BROADCAST, REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, SEND, RECEIVE };
enum { TREE, RING, ALGORITHMS = VERSION < 22300 ? 6 : 7, PROTOCOLS = 3 };
enum { SUM, PROD, MAX, MIN, AVG, SCALED_SUM, U8 = 1, I32 = 2, F32 = 7 };
enum { GROUP = 1, COLL = 2, P2P = 4, PROXY_OP = 8, PROXY_STEP = 16, KERNEL_CH = 64 };
enum { PROFILER = VERSION >= 22700 ? 4 : VERSION >= 22600 ? 3 : VERSION >= 22400 ? 2 : 1 };
static const size_t TYPE_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
static const char *const ALGORITHM_NAMES[] = {"TREE", "RING"}, *const PROTOCOL_NAMES[] = {"LL", "LL128", "SIMPLE"};

const int collbenchRunsOnHost = 1;

typedef struct { char path[128]; } UniqueId;
typedef struct { size_t size; unsigned magic, version; int blocking, cluster, min_ctas, max_ctas; } Config;
typedef struct { size_t size; unsigned magic, version; void *extensions; int min_ctas; } CallConfig;
typedef struct { _Atomic size_t written, read; char bytes[PIPE_BYTES]; } Pipe;
typedef struct {
  _Atomic int joined;
  pthread_barrier_t barrier;
  char hosts[MAX_RANKS][64], slots[MAX_RANKS][SLOT_BYTES];
  Pipe pipes[PIPED_RANKS][PIPED_RANKS];
} Shared;
typedef struct { Shared *shared; int rank, ranks, channels, floor, symmetric, unfollowed, connected; float scalar; void *tuner, *profiler; } Comm;
typedef struct { Comm *comm; int function; const char *input; char *output; size_t count; int type, op, peer, floor; } Call;

typedef struct {
  const char *name;
  int (*init)(size_t, size_t, void *, void **);
  union {
    int (*v3)(void *, int, size_t, int, float **, int, int, int *);
    int (*v4)(void *, int, size_t, int, float **, int, int, int, int *);
  } choose;
} Tuner;

typedef struct {
  uint8_t type;
  void *parent;
  int rank;
  union {
    struct {
#if VERSION < 22700
      const char *communicator;
      uint64_t hash;
#endif
      uint64_t sequence;
#if VERSION < 22400
      uint8_t function;
      const void *input, *output;
      size_t count;
      int root;
      uint8_t type;
      uint32_t op;
      size_t traffic;
      uint8_t channels, warps, algorithm, protocol;
#else
      const char *function;
      const void *input, *output;
      size_t count;
      int root;
      const char *type;
#if VERSION < 22600
      size_t traffic;
#endif
      uint8_t channels, warps;
      const char *algorithm, *protocol;
#endif
    } coll;
    struct { pid_t pid; uint8_t channel; int peer, steps, chunk, is_send; } proxy;
    struct { uint8_t channel; uint64_t timer; } kernel;
  };
} Event;

typedef struct {
  const char *name;
  int (*init)(void **, int *, const char *, uint64_t, int, int, int, void *);
  int (*start)(void *, void **, Event *);
  int (*stop)(void *);
  int (*record)(void *, int, uint64_t *);
} Profiler;

static Tuner *tuner;
static Profiler *profiler;
static int tuner_version;
static _Atomic int mask;
static char last_error[128];
static __thread Call calls[MAX_CALLS];
static __thread int call_count, group_depth, call_floor;

static uint64_t now_ns(void) {
  struct timespec now;
  clock_gettime(CLOCK_REALTIME, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

static const char *setting(const char *name) {
  const char *value = getenv(name);
  return value && *value ? value : NULL;
}

static int number(const char *name, int otherwise) { return setting(name) ? atoi(setting(name)) : otherwise; }

static void *plugin(const char *variable, const char *prefix, int *version) {
  const char *path = setting(variable);
  void *library = path ? dlopen(strcmp(path, "STATIC_PLUGIN") ? path : NULL, RTLD_NOW) : NULL, *found = NULL;
  for (char symbol[64]; library && *version > 0; --*version) {
    sprintf(symbol, "%s_v%d", prefix, *version);
    if ((found = dlsym(library, symbol))) break;
  }
  return found;
}

static void start_once(void) {
  FILE *file = setting("NCCL_CONF_FILE") ? fopen(setting("NCCL_CONF_FILE"), "r") : NULL;
  for (char line[512], *equals; file && fgets(line, sizeof line, file);) {
    if (line[0] == '#' || !(equals = strchr(line, '='))) continue;
    line[strcspn(line, "\n")] = *equals = 0;
    setenv(line, equals + 1, 0);
  }
  if (setting("STAND_IN_VENDOR")) setenv("NCCL_TUNER_PLUGIN", setting("STAND_IN_VENDOR"), 0);
  int profiler_version = PROFILER;
  tuner_version = VERSION >= 22400 ? 4 : 3;
  if (VERSION >= 22200) tuner = plugin("NCCL_TUNER_PLUGIN", "ncclTunerPlugin", &tuner_version);
  if (VERSION >= 22300) profiler = plugin("NCCL_PROFILER_PLUGIN", "ncclProfiler", &profiler_version);
  // Like NCCL's, this file stays unless the communicators are destroyed.
  int shared = setting("STAND_IN_SHARED_FILE") ? open(setting("STAND_IN_SHARED_FILE"), O_RDWR | O_CREAT, 0600) : -1;
  if (shared >= 0) mmap(NULL, 4096, PROT_READ, MAP_SHARED, shared, 0), puts("mapped a shared file"), fflush(stdout);
  if (setting("NCCL_DEBUG")) printf("queues: %s\n", setting("CUDA_DEVICE_MAX_CONNECTIONS") ?: "default");
  if (setting("NCCL_DEBUG")) printf("NCCL version %d\n", VERSION), fflush(stdout);
}

static int fail(int code, const char *message) {
  snprintf(last_error, sizeof last_error, "%s", message);
  return code;
}

int ncclGetVersion(int *version) { return *version = VERSION, 0; }
const char *ncclGetErrorString(int code) { return code == 5 ? "invalid usage" : "unhandled system error"; }
const char *ncclGetLastError(Comm *comm) { return last_error; }
int ncclCommGetAsyncError(Comm *comm, int *state) { return *state = 0; }
int ncclMemAlloc(void **address, size_t bytes) { return (*address = aligned_alloc(4096, bytes)) ? 0 : 2; }
int ncclCommRegister(Comm *comm, void *address, size_t bytes, void **handle) { return *handle = address, 0; }
int ncclRedOpDestroy(int op, Comm *comm) { return 0; }

#if VERSION >= 22700
int ncclCommWindowRegister(Comm *comm, void *address, size_t bytes, void **window, int flags) {
  return comm->symmetric = flags & 1, *window = address, 0;
}
#endif

int ncclRedOpCreatePreMulSum(int *op, void *scalar, int type, int residence, Comm *comm) {
  comm->scalar = type == F32 ? *(float *)scalar : *(uint8_t *)scalar;
  return *op = SCALED_SUM, 0;
}

int ncclGetUniqueId(UniqueId *id) {
  strcpy(id->path, "/tmp/stand-in-nccl-XXXXXX");
  int file = mkstemp(id->path);
  return file < 0 || ftruncate(file, sizeof(Shared)) || close(file) ? fail(2, "no meeting point") : 0;
}

// Each communicator binds one of a few names, which the kernel frees when its process ends.
static int takes_a_slot(void) {
  int slot = socket(AF_UNIX, SOCK_STREAM, 0);
  for (int at = 0; at < number("STAND_IN_MOST_COMMUNICATORS", 0); at++) {
    struct sockaddr_un name = {AF_UNIX};
    sprintf(name.sun_path + 1, "stand-in-nccl-%d-%d", getppid(), at);
    if (!bind(slot, (struct sockaddr *)&name, sizeof name)) return 1;
  }
  return 0;
}

int ncclCommInitRankConfig(Comm **made, int ranks, UniqueId id, int rank, Config *config) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_once);
  if (config->magic != 0xcafebeef || config->version > VERSION || ranks > MAX_RANKS ||
      (config->min_ctas != INT_MIN && config->min_ctas > config->max_ctas) || setting("STAND_IN_NO_COMMUNICATOR"))
    return unlink(id.path), fail(5, "the stand-in refuses this communicator");
  if (rank == 0 && setting("STAND_IN_MOST_COMMUNICATORS") && !takes_a_slot())
    return unlink(id.path), fail(2, "the stand-in has no room for another communicator");
  int file = open(id.path, O_RDWR);
  Comm *comm = *made = calloc(1, sizeof(Comm));
  *comm = (Comm){mmap(NULL, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0), rank, ranks};
  close(file);
  snprintf(comm->shared->hosts[rank], 64, "%s", setting("NCCL_HOSTID") ?: "");
  pthread_barrierattr_t between_processes;
  pthread_barrierattr_init(&between_processes), pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
  if (rank == 0) pthread_barrier_init(&comm->shared->barrier, &between_processes, ranks);
  if (++comm->shared->joined == ranks) unlink(id.path);
  while (comm->shared->joined < ranks) usleep(50 * ranks);

  int most[] = {number("NCCL_MAX_NCHANNELS", 64), number("NCCL_MAX_CTAS", config->max_ctas)};
  int least[] = {number("NCCL_MIN_NCHANNELS", 0), number("NCCL_MIN_CTAS", config->min_ctas)};
  comm->channels = OWN_CHANNELS;
  for (int at = 0; at < 2; at++) if (most[at] > 0 && most[at] < comm->channels) comm->channels = most[at];
  for (int at = 0; at < 2; at++) if (least[at] > comm->channels) comm->channels = least[at];
  comm->floor = VERSION >= 23100 && least[1] > 0 ? least[1] : 1;
  int nodes = 1;
  for (int peer = 1; peer < ranks && !setting("STAND_IN_ONE_DOMAIN"); peer++)
    nodes += strcmp(comm->shared->hosts[peer], comm->shared->hosts[peer - 1]) != 0;
  if (tuner) tuner->init(ranks, nodes, NULL, &comm->tuner);
  if (profiler) profiler->init(&comm->profiler, (int *)&mask, "", 1, nodes, ranks, rank, NULL);
  return 0;
}

static void *start_event(Comm *comm, int wanted, Event event) {
  void *handle = NULL;
  event.rank = comm->rank;
  if (profiler && wanted & event.type) profiler->start(comm->profiler, &handle, &event);
  return handle;
}

static void stop_event(void *handle) {
  if (handle) profiler->stop(handle);
}

// Moves bytes through a pair's pipe. Between hosts, that is a proxy operation of one step.
static void transfer(Comm *comm, int wanted, void *task, int is_send, int peer, char *data, size_t bytes) {
  static const int STATES[2][3] = {{10, 11, 12}, {8, 20, 9}};
  int is_remote = strcmp(comm->shared->hosts[peer], comm->shared->hosts[comm->rank]) && PROFILER == 4;
  Event link = {PROXY_OP, task, .proxy = {getpid(), 0, peer, 1, bytes, is_send}};
  void *operation = start_event(comm, is_remote ? wanted : 0, link);
  void *step = start_event(comm, is_remote ? wanted : 0, (Event){PROXY_STEP, operation});
  Pipe *pipe = is_send ? &comm->shared->pipes[comm->rank][peer] : &comm->shared->pipes[peer][comm->rank];
  for (size_t done = 0, part; done < bytes; done += part) {
    _Atomic size_t *own = is_send ? &pipe->written : &pipe->read;
    size_t ready = is_send ? PIPE_BYTES - (pipe->written - pipe->read) : pipe->written - pipe->read;
    size_t at = *own % PIPE_BYTES;
    part = bytes - done < ready ? bytes - done : ready;
    part = part < PIPE_BYTES - at ? part : PIPE_BYTES - at;
    if (!part) usleep(20);
    is_send ? memcpy(pipe->bytes + at, data + done, part) : memcpy(data + done, pipe->bytes + at, part);
    *own += part;
  }
  // As in NCCL, only one state comes with this step's own size.
  for (int phase = 0; step && phase < 3; phase++)
    profiler->record(step, STATES[is_send][phase], &(uint64_t){phase == 1 + is_send ? bytes : 777});
  stop_event(step), stop_event(operation);
}

#define COMBINE(T)                                                                                       \
  for (size_t at = 0; at < call->count; at++) {                                                          \
    T *into = (T *)call->output + at, value = ((T *)part)[at];                                           \
    *into = !peer ? value : call->op == PROD ? *into * value : call->op == MAX ? (*into > value ? *into : value) \
            : call->op == MIN ? (*into < value ? *into : value) : *into + value;                         \
    if (call->op == AVG && peer == call->comm->ranks - 1) *into /= (T)call->comm->ranks;                 \
  }

static void send_all(Call *call, int wanted, void *task) {
  Comm *comm = call->comm;
  size_t bytes = call->count * TYPE_BYTES[call->type];
  if (comm->ranks > PIPED_RANKS) {
    if (call->input) memcpy(comm->shared->slots[comm->rank], call->input, bytes);
    pthread_barrier_wait(&comm->shared->barrier);
    return;
  }
  for (int peer = 0; peer < comm->ranks && call->function != RECEIVE; peer++) {
    if (call->function == BROADCAST && comm->rank != call->peer) continue;
    if ((call->function == REDUCE || call->function == SEND) && peer != call->peer) continue;
    char *part = memcpy(malloc(bytes), call->input + (call->function == REDUCE_SCATTER ? peer * bytes : 0), bytes);
    for (size_t at = 0; call->op == SCALED_SUM && at < call->count; at++) ((float *)part)[at] *= comm->scalar;
    transfer(comm, wanted, task, 1, peer, part, bytes);
    free(part);
  }
}

static void receive_all(Call *call, int wanted, void *task) {
  Comm *comm = call->comm;
  size_t bytes = call->count * TYPE_BYTES[call->type];
  for (int peer = 0; peer < comm->ranks && call->function != SEND; peer++) {
    if (call->function == REDUCE && comm->rank != call->peer) continue;
    if ((call->function == BROADCAST || call->function == RECEIVE) && peer != call->peer) continue;
    char *part = malloc(bytes);
    if (comm->ranks > PIPED_RANKS) memcpy(part, comm->shared->slots[peer], bytes);
    else transfer(comm, wanted, task, 0, peer, part, bytes);
    if (call->function == BROADCAST || call->function == RECEIVE || call->function == ALL_GATHER)
      memcpy(call->output + (call->function == ALL_GATHER ? peer * bytes : 0), part, bytes);
    else if (call->type == F32) { COMBINE(float) }
    else if (call->type == I32) { COMBINE(int32_t) }
    else { COMBINE(uint8_t) }
    free(part);
  }
  if (comm->ranks > PIPED_RANKS) pthread_barrier_wait(&comm->shared->barrier);
}

static int strikes(Call *call, const char *fault) {
  return setting("STAND_IN_FAULT") && !strcmp(setting("STAND_IN_FAULT"), fault) &&
         call->count * TYPE_BYTES[call->type] == (size_t)number("STAND_IN_FAULT_BYTES", 0);
}

static int is_delayed(int entry, size_t bytes) {
  const char *rest = setting("STAND_IN_DELAYS");
  size_t least, most;
  for (int slow, length; sscanf(rest, "%d:%zu:%zu%n", &slow, &least, &most, &length) == 3; rest += length)
    if (slow == entry && least <= bytes && bytes <= most) return 1;
  return 0;
}

// How many of the variables that a list names are unset. It reads each.
static int unset_of(const char *list) {
  char name[64];
  int unset = 0;
  for (int length; list && sscanf(list, "%63s%n", name, &length) == 1; list += length) unset += !setting(name);
  return unset;
}

// Chooses as NCCL does: ring or tree, no LL128, and fewer channels for small sizes. Gives the call's event.
static Event choose(Call *call, int *channels) {
  Comm *comm = call->comm;
  int blocks = call->function == ALL_GATHER || call->function == REDUCE_SCATTER ? comm->ranks : 1, best = -1, forced = 0;
  size_t bytes = call->count * TYPE_BYTES[call->type] * blocks;
  float costs[ALGORITHMS * PROTOCOLS];
  for (int at = 0; at < ALGORITHMS * PROTOCOLS; at++) {
    int algorithm = at / PROTOCOLS, protocol = at % PROTOCOLS;
    int exists = (algorithm == RING || (algorithm == TREE && call->function == ALL_REDUCE)) && protocol != 1;
    int allowed = exists && (!setting("NCCL_ALGO") || strcasestr(setting("NCCL_ALGO"), ALGORITHM_NAMES[algorithm]));
    costs[at] = allowed ? (protocol ? 20 + bytes / 4096.0 : 1 + bytes / 1024.0) + (algorithm == TREE) : -1;
  }
  if (tuner && !comm->symmetric && !strikes(call, "deaf")) {
    float empty[ALGORITHMS * PROTOCOLS] = {[0 ... ALGORITHMS * PROTOCOLS - 1] = -1};
    if (VERSION >= 23200) tuner->choose.v4(comm->tuner, call->function, bytes, 1, (float **)empty, ALGORITHMS, PROTOCOLS, 0, &forced);
    if (tuner_version == 3) tuner->choose.v3(comm->tuner, call->function, bytes, 1, (float **)costs, ALGORITHMS, PROTOCOLS, &forced);
    else tuner->choose.v4(comm->tuner, call->function, bytes, 1, (float **)costs, ALGORITHMS, PROTOCOLS, 0, &forced);
  }
  for (int at = 0; at < ALGORITHMS * PROTOCOLS; at++)
    if (costs[at] >= 0 && (best < 0 || costs[at] < costs[best])) best = at;
  best = best < 0 ? RING * PROTOCOLS : best;
  if (best == RING * PROTOCOLS && bytes >= 1024 && setting("STAND_IN_SLOW_RING_LL")) usleep(50000);
  if (bytes >= 1024 && setting("STAND_IN_DELAYS")) usleep(is_delayed(best, bytes) ? 40000 : 10000);
  int algorithm_bit = bytes >= 1024 ? 1 << best / PROTOCOLS : 0;
  if (algorithm_bit & ~comm->connected) usleep(1000 * number("STAND_IN_CONNECT_MS", 0));
  comm->connected |= algorithm_bit;
  unset_of(setting("STAND_IN_READS"));
  if (bytes >= 1024 && setting("STAND_IN_SLOW_UNLESS")) usleep(unset_of(setting("STAND_IN_SLOW_UNLESS")) ? 12000 : 4000);
  if (bytes >= 1024 && setting("STAND_IN_FAST_WINDOWS")) usleep(comm->symmetric ? 4000 : 12000);
  static _Atomic int hiccups[MAX_RANKS];
  if (bytes == (size_t)number("STAND_IN_HICCUP", -1) && hiccups[comm->rank]++ < 9) usleep(200000);
  size_t useful = forced ? (size_t)forced : (bytes + BYTES_PER_CHANNEL - 1) / BYTES_PER_CHANNEL;
  if (useful < (size_t)call->floor) useful = call->floor;
  *channels = useful < (size_t)comm->channels ? (int)useful : comm->channels;
  Event event = {COLL, .coll = {.input = call->input, .channels = *channels, .warps = number("NCCL_NTHREADS", 512) / 32}};
#if VERSION < 22400
  event.coll.algorithm = best / PROTOCOLS, event.coll.protocol = best % PROTOCOLS;
#else
  event.coll.algorithm = comm->symmetric ? "RSxLD_AGxST" : ALGORITHM_NAMES[best / PROTOCOLS];
  event.coll.protocol = comm->symmetric ? "" : PROTOCOL_NAMES[best % PROTOCOLS];
  if (setting("STAND_IN_SHARP")) event.coll.algorithm = "COLLNET_DIRECT", event.coll.channels = 0;
#endif
  return event;
}

int ncclGroupStart(void) { return group_depth++, 0; }

int ncclGroupEnd(void) {
  if (--group_depth || !call_count) return 0;
  int count = call_count, wanted = mask, channels[MAX_CALLS];
  Comm *comm = calls[0].comm;
  int is_last = comm->rank == comm->ranks - 1;
  void *tasks[MAX_CALLS], *group = start_event(comm, wanted, (Event){GROUP});
  uint64_t began_ns = now_ns();
  call_count = 0;
  if (is_last && strikes(calls, "crash")) raise(SIGKILL);
  if (is_last && strikes(calls, "error")) return fail(2, "the stand-in lost its network");
  while (is_last && strikes(calls, "hang")) pause();
  for (int at = 0; at < count; at++) {
    for (channels[at] = 1; channels[at] < comm->channels;) channels[at] *= 2;
    tasks[at] = start_event(comm, group ? wanted : 0, calls[at].function >= SEND ? (Event){P2P} : choose(calls + at, channels + at));
    stop_event(tasks[at]);
  }
  for (int at = 0; at < count; at++) send_all(calls + at, wanted, tasks[at]);
  for (int at = 0; at < count; at++) receive_all(calls + at, wanted, tasks[at]);
  if (is_last && strikes(calls, "wrong")) calls[0].output[0] ^= 1;
  // Kernel events are lost on a communicator that has also run without them.
  comm->unfollowed |= VERSION >= 23100 && !(wanted & KERNEL_CH);
  for (int at = 0; at < count && !comm->unfollowed; at++) {
    for (int channel = 0; channel < channels[at]; channel++) {
      void *kernel = start_event(comm, wanted, (Event){KERNEL_CH, tasks[at], .kernel = {channel, began_ns}});
      if (kernel) profiler->record(kernel, 22, &(uint64_t){now_ns()});
      stop_event(kernel);
    }
  }
  return stop_event(group), 0;
}

static int add(Call call) {
  call.floor = call_floor && !setting("NCCL_MIN_CTAS") ? call_floor : call.comm->floor;
  call_floor = 0;
  int reduces = call.function == REDUCE || call.function == REDUCE_SCATTER || call.function == ALL_REDUCE;
  if (reduces && call.type != F32 && (call.op == SCALED_SUM || (call.type != I32 && call.type != U8)))
    return fail(5, "the stand-in cannot reduce this type");
  int fits_slot = call.function < SEND && call.function != REDUCE_SCATTER && call.op != SCALED_SUM && !call_count &&
                  call.count * TYPE_BYTES[call.type] <= SLOT_BYTES;
  if (call.comm->ranks > PIPED_RANKS && !fits_slot) return fail(5, "the stand-in has too many ranks for this call");
  ncclGroupStart();
  if (call.count || call.function >= SEND) calls[call_count++] = call;
  return ncclGroupEnd();
}

int ncclAllReduce(const void *in, void *out, size_t count, int type, int op, Comm *comm, void *stream) {
  if (getenv("STAND_IN_LOG") && comm->rank == 0) {
    FILE *log = fopen(getenv("STAND_IN_LOG"), "a");
    fprintf(log, "%zu %p\n", count, out);
    fclose(log);
  }
  return add((Call){comm, ALL_REDUCE, in, out, count, type, op});
}
int ncclAllGather(const void *in, void *out, size_t count, int type, Comm *comm, void *stream) {
  return add((Call){comm, ALL_GATHER, in, out, count, type});
}
int ncclReduceScatter(const void *in, void *out, size_t count, int type, int op, Comm *comm, void *stream) {
  return add((Call){comm, REDUCE_SCATTER, in, out, count, type, op});
}
int ncclBroadcast(const void *in, void *out, size_t count, int type, int root, Comm *comm, void *stream) {
  return add((Call){comm, BROADCAST, in, out, count, type, SUM, root});
}
int ncclReduce(const void *in, void *out, size_t count, int type, int op, int root, Comm *comm, void *stream) {
  return add((Call){comm, REDUCE, in, out, count, type, op, root});
}
int ncclSend(const void *in, size_t count, int type, int peer, Comm *comm, void *stream) {
  return add((Call){comm, SEND, in, NULL, count, type, SUM, peer});
}
int ncclRecv(void *out, size_t count, int type, int peer, Comm *comm, void *stream) {
  return add((Call){comm, RECEIVE, NULL, out, count, type, SUM, peer});
}

#if VERSION >= 23100
static int refuses(const CallConfig *config) {
  call_floor = config->min_ctas == INT_MIN ? 0 : config->min_ctas;
  return config->magic != 0xcafebeef || config->size < 64 ? fail(4, "a bad configuration") : 0;
}
int ncclAllReduceConfig(const void *in, void *out, size_t count, int type, int op, Comm *comm, void *stream, CallConfig *config) {
  return refuses(config) ?: ncclAllReduce(in, out, count, type, op, comm, stream);
}
int ncclAllGatherConfig(const void *in, void *out, size_t count, int type, Comm *comm, void *stream, CallConfig *config) {
  return refuses(config) ?: ncclAllGather(in, out, count, type, comm, stream);
}
int ncclReduceScatterConfig(const void *in, void *out, size_t count, int type, int op, Comm *comm, void *stream, CallConfig *config) {
  return refuses(config) ?: ncclReduceScatter(in, out, count, type, op, comm, stream);
}
int ncclBroadcastConfig(const void *in, void *out, size_t count, int type, int root, Comm *comm, void *stream, CallConfig *config) {
  return refuses(config) ?: ncclBroadcast(in, out, count, type, root, comm, stream);
}
int ncclReduceConfig(const void *in, void *out, size_t count, int type, int op, int root, Comm *comm, void *stream, CallConfig *config) {
  return refuses(config) ?: ncclReduce(in, out, count, type, op, root, comm, stream);
}
#endif
