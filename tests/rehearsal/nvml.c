/* As much of NVIDIA's management library as Ray and vLLM need in order to see GPUs.
 * The environment describes them, so nodes on one machine can have different ones. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3 };

static unsigned setting(const char *name) {
    const char *value = getenv(name);
    return value ? atoi(value) : 0;
}

int nvmlInit(void) { return OK; }
int nvmlInit_v2(void) { return OK; }
int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int error) { return "The pretended GPUs cannot do this."; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = setting("PRETEND_GPU_COUNT");
    return OK;
}

/* A handle is the GPU's index plus one, as a null handle would be invalid. */
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *gpu) {
    *gpu = index + 1;
    return index < setting("PRETEND_GPU_COUNT") ? OK : INVALID_ARGUMENT;
}

int nvmlDeviceGetHandleByUUID(const char *uuid, uintptr_t *gpu) {
    unsigned index;
    if (sscanf(uuid, "GPU-%u", &index) != 1) return INVALID_ARGUMENT;
    return nvmlDeviceGetHandleByIndex_v2(index, gpu);
}

int nvmlDeviceGetIndex(uintptr_t gpu, unsigned *index) {
    *index = gpu - 1;
    return OK;
}

int nvmlDeviceGetUUID(uintptr_t gpu, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%08u-0000-0000-0000-000000000000", (unsigned)gpu - 1);
    return OK;
}

int nvmlDeviceGetName(uintptr_t gpu, char *name, unsigned size) {
    snprintf(name, size, "%s", getenv("PRETEND_GPU_NAME"));
    return OK;
}

int nvmlDeviceGetCudaComputeCapability(uintptr_t gpu, int *major, int *minor) {
    *major = setting("PRETEND_GPU_CAPABILITY") / 10;
    *minor = setting("PRETEND_GPU_CAPABILITY") % 10;
    return OK;
}

int nvmlDeviceGetMemoryInfo(uintptr_t gpu, uint64_t total_free_used[3]) {
    total_free_used[0] = total_free_used[1] = (uint64_t)setting("PRETEND_GPU_MIB") << 20;
    total_free_used[2] = 0;
    return OK;
}

int nvmlDeviceGetP2PStatus(uintptr_t from, uintptr_t to, int link, int *status) {
    *status = OK;
    return OK;
}
