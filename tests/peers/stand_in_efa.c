/* A stand-in for libfabric 1.18 on a host with EFA: the installed library's tcp provider, on loopback, under EFA's name.
 * As on EFA's first generations, writes are emulated for a caller that asks for an earlier version. With
 * FI_EFA_USE_DEVICE_RDMA=0 they always are. REAL is the installed library's path. */
#include <dlfcn.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_ext.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define CALL(name) ((__typeof__(&name))dlsym(dlopen(REAL, RTLD_NOW | RTLD_DEEPBIND), #name))

enum { EMULATED_WRITE = FI_OPT_EFA_RNR_RETRY + 2 };

static uint32_t asked_version;
static char *real_name;
static struct fi_ops_fabric real_fabric_ops, fabric_ops;
static struct fi_ops_domain real_domain_ops, domain_ops;
static struct fi_ops_ep endpoint_ops;

uint32_t fi_version(void) { return FI_VERSION(1, 18); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return CALL(fi_dupinfo)(info); }
void fi_freeinfo(struct fi_info *info) { CALL(fi_freeinfo)(info); }
const char *fi_strerror(int number) { return CALL(fi_strerror)(number); }

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
               struct fi_info **list) {
  struct fi_info *own = fi_dupinfo(hints);
  own->fabric_attr->prov_name = strdup("tcp");
  asked_version = version;
  int code = CALL(fi_getinfo)(FI_VERSION(1, 17), "127.0.0.1", NULL, FI_SOURCE, own, list);
  if (code == 0) {
    (*list)->next = NULL;
    real_name = (*list)->fabric_attr->prov_name;
    (*list)->fabric_attr->prov_name = strdup("efa");
  }
  return code;
}

static int get_option(fid_t endpoint, int level, int name, void *value, size_t *length) {
  if (level != FI_OPT_ENDPOINT || name != EMULATED_WRITE || *length != sizeof(bool)) return -FI_ENOPROTOOPT;
  const char *setting = getenv("FI_EFA_USE_DEVICE_RDMA");
  *(bool *)value = asked_version < FI_VERSION(1, 18) || (setting && !strcmp(setting, "0"));
  return 0;
}

static struct fi_info *as_tcp(struct fi_info *info) {
  struct fi_info *copy = fi_dupinfo(info);
  copy->fabric_attr->prov_name = strdup(real_name);
  return copy;
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **out, void *context) {
  int code = real_domain_ops.endpoint(domain, as_tcp(info), out, context);
  if (code) return code;
  endpoint_ops = *(*out)->ops;
  endpoint_ops.getopt = get_option;
  (*out)->ops = &endpoint_ops;
  return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **out, void *context) {
  int code = real_fabric_ops.domain(fabric, as_tcp(info), out, context);
  if (code) return code;
  domain_ops = real_domain_ops = *(*out)->ops;
  domain_ops.endpoint = open_endpoint;
  (*out)->ops = &domain_ops;
  return 0;
}

int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **out, void *context) {
  struct fi_fabric_attr own = *attributes;
  own.prov_name = real_name;
  int code = CALL(fi_fabric)(&own, out, context);
  if (code) return code;
  fabric_ops = real_fabric_ops = *(*out)->ops;
  fabric_ops.domain = open_domain;
  (*out)->ops = &fabric_ops;
  return 0;
}
