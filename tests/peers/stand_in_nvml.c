/* A stand-in for NVML: three GPUs that sysfs does not know. The first two have 12 NVLinks to each other, of which
 * the last is down. The third has none, may not use P2P, and has trained to 8 of 16 lanes. */
#include <stdint.h>
#include <stdio.h>

typedef struct {
  char short_bus_id[16];
  unsigned domain, bus, device, ids, subsystem;
  char bus_id[32];
} pci_info;

typedef struct {
  unsigned field, link;
  long long timestamp, latency;
  int type, status;
  union {
    double real;
    unsigned whole;
  } value;
} field_value;

enum { NOT_SUPPORTED = 3, NVLINK_STATE = 165 };

static int answer(unsigned *out, unsigned value) { return *out = value, 0; }

int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *out) { return answer(out, 3); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *gpu) { return *gpu = index, 0; }
int nvmlDeviceGetPerformanceState(uintptr_t gpu, unsigned *out) { return answer(out, 0); }
int nvmlDeviceGetCurrPcieLinkGeneration(uintptr_t gpu, unsigned *out) { return answer(out, 5); }
int nvmlDeviceGetMaxPcieLinkGeneration(uintptr_t gpu, unsigned *out) { return answer(out, 5); }
int nvmlDeviceGetCurrPcieLinkWidth(uintptr_t gpu, unsigned *out) { return answer(out, gpu == 2 ? 8 : 16); }
int nvmlDeviceGetMaxPcieLinkWidth(uintptr_t gpu, unsigned *out) { return answer(out, 16); }

int nvmlDeviceGetCudaComputeCapability(uintptr_t gpu, unsigned *major, unsigned *minor) {
  return answer(major, 9) | answer(minor, 0);
}

int nvmlDeviceGetPciInfo_v3(uintptr_t gpu, pci_info *pci) {
  snprintf(pci->short_bus_id, sizeof pci->short_bus_id, "FFF0:A%u:00.0", (unsigned)gpu);
  snprintf(pci->bus_id, sizeof pci->bus_id, "0000FFF0:A%u:00.0", (unsigned)gpu);
  pci->ids = 0x233010de;
  pci->subsystem = 0x16c110de;
  return 0;
}

int nvmlDeviceGetNvLinkCapability(uintptr_t gpu, unsigned link, unsigned capability, unsigned *out) {
  return gpu < 2 && link < 12 ? answer(out, 1) : NOT_SUPPORTED;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(uintptr_t gpu, unsigned link, pci_info *pci) {
  return nvmlDeviceGetPciInfo_v3(1 - gpu, pci);
}

int nvmlDeviceGetFieldValues(uintptr_t gpu, int count, field_value *asked) {
  asked->status = asked->field == NVLINK_STATE ? answer(&asked->value.whole, asked->link < 11) : NOT_SUPPORTED;
  return 0;
}

int nvmlDeviceGetP2PStatus(uintptr_t gpu, uintptr_t peer, unsigned access, unsigned *out) {
  return answer(out, gpu == 2 || peer == 2);
}
