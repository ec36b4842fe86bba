// The NCCL tuner plugin that `collbench tune` writes. The build compiles it once, with no rules, and `tune` fills
// in `table` in a copy. It calls no library, so it loads wherever NCCL does.

#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

// These and the two structs are mirrored in plugin.rs.
enum { MAX_RULES = 4096, NOTE_BYTES = 232 };

struct rule {
  uint64_t min_bytes, max_bytes;
  uint32_t ranks, nodes;
  // Numbered as in NCCL. 0 channels is NCCL's own count.
  uint16_t collective, algorithm, protocol, channels;
};

struct table {
  char marker[16];
  uint32_t format, count;
  // What the rules were measured on.
  char note[NOTE_BYTES];
  struct rule rules[MAX_RULES];
};

// Volatile, so that the compiler does not build the empty table's contents into the code.
static const volatile struct table table = {.marker = "collbench rules", .format = 1};

enum { REDUCE = 1, REDUCE_SCATTER = 3, ALL_REDUCE = 4, RING = 1 };
enum { SUCCESS = 0, LOG_INFO = 3, LOG_INIT = 1, LOG_TUNING = 64 };
typedef void (*logger)(int level, unsigned long flags, const char *file, int line, const char *format, ...);

// A communicator's context is its shape, which fits in the pointer itself.
_Static_assert(sizeof(void *) == 8, "NCCL runs only on 64-bit hosts");
static void *shape(uint64_t ranks, uint64_t nodes) { return (void *)(uintptr_t)(ranks << 32 | nodes); }

static int init_v3(size_t ranks, size_t nodes, logger log, void **context) {
  *context = shape(ranks, nodes);
  unsigned count = 0;
  for (uint32_t at = 0; at < table.count; at++) {
    count += shape(table.rules[at].ranks, table.rules[at].nodes) == *context;
  }
  if (log) {
    log(LOG_INFO, LOG_INIT | LOG_TUNING, "collbench", __LINE__, "TUNER/collbench: %u rules for %zu ranks on %zu nodes. %s",
        count, ranks, nodes, (const char *)table.note);
  }
  return SUCCESS;
}

static int init_v5(void **context, uint64_t id, size_t ranks, size_t nodes, logger log, void *domains, void *constants) {
  (void)id, (void)domains, (void)constants;
  return init_v3(ranks, nodes, log, context);
}

// A ring rounds at every hop, so above 8 ranks NCCL keeps fp8 reductions off it, by making rings 1,024 times as costly.
// A tuner is not told the data type, and sees only that. No ring that is worth a rule comes near the square root.
static int shuns_rings(void *context, int collective, const float *costs, int algorithms, int protocols) {
  int reduces = collective == REDUCE || collective == REDUCE_SCATTER || collective == ALL_REDUCE;
  if (!reduces || (uintptr_t)context >> 32 <= 8) return 0;
  float ring = -1, other = -1;
  for (int entry = 0; entry < algorithms * protocols; entry++) {
    float *least = entry / protocols == RING ? &ring : &other;
    if (costs[entry] >= 0 && (*least < 0 || costs[entry] < *least)) *least = costs[entry];
  }
  return other >= 0 && ring > 32 * other;
}

// `costs` is declared float** by NCCL, and is a flat array. NCCL runs its cheapest entry that is not negative.
static int choose_v3(void *context, int collective, size_t bytes, int calls, float *costs, int algorithms,
                     int protocols, int *channels) {
  (void)calls;
  int chosen = -1, chosen_channels = 0;
  for (uint32_t at = 0; at < table.count; at++) {
    const volatile struct rule *rule = &table.rules[at];
    if (rule->collective != collective || bytes < rule->min_bytes || bytes > rule->max_bytes ||
        shape(rule->ranks, rule->nodes) != context) {
      continue;
    }
    // NCCL does not check again, so a pair that it has ruled out must stay so.
    int entry = rule->algorithm * protocols + rule->protocol;
    if (rule->algorithm >= algorithms || rule->protocol >= protocols || costs[entry] < 0) continue;
    if (rule->algorithm == RING && shuns_rings(context, collective, costs, algorithms, protocols)) continue;
    // Rules overlap where a site's tuner changes its choice. NCCL's costs decide there, and then the larger size's rule.
    if (chosen < 0 || costs[entry] <= costs[chosen]) chosen = entry, chosen_channels = rule->channels;
  }
  if (chosen >= 0) {
    costs[chosen] = 0;
    *channels = chosen_channels;
  }
  return SUCCESS;
}

static int choose_v4(void *context, int collective, size_t bytes, int calls, float *costs, int algorithms,
                     int protocols, int registered, int *channels) {
  (void)registered;
  return choose_v3(context, collective, bytes, calls, costs, algorithms, protocols, channels);
}

static int finish(void *context) {
  (void)context;
  return SUCCESS;
}

#define PLUGIN(symbol, init_function, choose_function)                                                            \
  EXPORT const struct {                                                                                           \
    const char *name;                                                                                             \
    __typeof__(init_function) *init;                                                                              \
    __typeof__(choose_function) *choose;                                                                          \
    __typeof__(finish) *finish;                                                                                   \
  } symbol = {"collbench", init_function, choose_function, finish}

// Version 3, of NCCL 2.22, is the first in which NCCL says which pairs can run.
PLUGIN(ncclTunerPlugin_v3, init_v3, choose_v3);
PLUGIN(ncclTunerPlugin_v4, init_v3, choose_v4);
PLUGIN(ncclTunerPlugin_v5, init_v5, choose_v4);
