/* A stand-in for NVIDIA's library, with four GPUs: 0 and 1 work, 2 has no utilisation
   (as under MIG), and 3 is lost. */
#include <stdio.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, GPU_LOST = 15, GPUS = 4 };
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned version; unsigned long long total, reserved, free, used; } Memory;

static unsigned devices[GPUS] = {0, 1, 2, 3};

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = GPUS;
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, unsigned **device) {
    if (index >= GPUS) return INVALID_ARGUMENT;
    *device = &devices[index];
    return SUCCESS;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, unsigned **device) {
    unsigned index;
    if (sscanf(uuid, "GPU-%u", &index) != 1 || index >= GPUS) return NOT_FOUND;
    return nvmlDeviceGetHandleByIndex_v2(index, device);
}

int nvmlDeviceGetUtilizationRates(const unsigned *device, Utilization *utilization) {
    if (*device == 2) return NOT_SUPPORTED;
    if (*device == 3) return GPU_LOST;
    utilization->gpu = 40 + 20 * *device;
    utilization->memory = 5;
    return SUCCESS;
}

int nvmlDeviceGetMemoryInfo_v2(const unsigned *device, Memory *memory) {
    if (*device == 3) return GPU_LOST;
    if (memory->version != 0x02000028) return INVALID_ARGUMENT;
    memory->total = 80ULL << 30;
    memory->reserved = 0;
    memory->used = (*device + 1ULL) << 30;
    memory->free = memory->total - memory->used;
    return SUCCESS;
}
