// A libcuda.so.1 that describes GPUs and runs nothing, for the real cuda-bindings to talk to.
// It is an H100 under CUDA 13.0, unless the variables MOCK_* say otherwise. Numbers and layouts are those of cuda.h.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, NOT_INITIALIZED = 3, NO_DEVICE = 100, INVALID_DEVICE = 101, NOT_FOUND = 500 };
enum { SMS = 132, SM_GRANULE = 8, RESOURCE_TYPE_SM = 1, STREAM_NON_BLOCKING = 1, GREEN_CTX_DEFAULT_STREAM = 1 };

static int initialized;

static int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }
static int gpus(void) { return setting("MOCK_GPUS", 1); }
static int check(int device) { return !initialized ? NOT_INITIALIZED : device < 0 || device >= gpus() ? INVALID_DEVICE : SUCCESS; }

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* found) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name);
  if (found) *found = !*function;
  return *function ? SUCCESS : NOT_FOUND;
}

int cuInit(unsigned flags) {
  const int status = setting("MOCK_INIT_STATUS", gpus() ? SUCCESS : NO_DEVICE);
  initialized = status == SUCCESS;
  return status;
}

int cuDriverGetVersion(int* version) { return *version = setting("MOCK_CUDA", 13000), SUCCESS; }
int cuDeviceGetCount(int* count) { return *count = gpus(), check(0); }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, check(ordinal); }
int cuDeviceGetName(char* name, int size, int device) { return snprintf(name, size, "NVIDIA H100 80GB HBM3"), check(device); }
int cuDeviceGetUuid(char* uuid, int device) { return memset(uuid, 0xE0 + device, 16), check(device); }

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* active) {
  *flags = 0;
  *active = device == setting("MOCK_CONTEXT_ON", -1);
  return check(device);
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  switch (attribute) {
    case 13: *value = 1980000; break;                               // CLOCK_RATE
    case 16: *value = setting("MOCK_SMS", SMS); break;              // MULTIPROCESSOR_COUNT
    case 20: *value = setting("MOCK_COMPUTE_MODE", 0); break;       // COMPUTE_MODE
    case 36: *value = 2619000; break;                               // MEMORY_CLOCK_RATE
    case 37: *value = 5120; break;                                  // GLOBAL_MEMORY_BUS_WIDTH
    case 38: *value = 50 << 20; break;                              // L2_CACHE_SIZE
    case 39: *value = 2048; break;                                  // MAX_THREADS_PER_MULTIPROCESSOR
    case 75: *value = setting("MOCK_CAPABILITY", 90) / 10; break;   // COMPUTE_CAPABILITY_MAJOR
    case 76: *value = setting("MOCK_CAPABILITY", 90) % 10; break;   // COMPUTE_CAPABILITY_MINOR
    case 81: *value = 228 << 10; break;                             // MAX_SHARED_MEMORY_PER_MULTIPROCESSOR
    case 97: *value = 227 << 10; break;                             // MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
    default: return INVALID_VALUE;
  }
  return check(device);
}

// Partitions. A handle is made of its device and its SMs, so a test can read from a stream where it would run.
typedef struct { int type; char padding[92]; unsigned sms; } Resource;  // the start of CUdevResource

int cuDeviceGetDevResource(int device, Resource* resource, int type) {
  *resource = (Resource){.type = type, .sms = setting("MOCK_SMS", SMS)};
  return type == RESOURCE_TYPE_SM ? check(device) : INVALID_VALUE;
}

int cuDevSmResourceSplitByCount(Resource* groups, unsigned* count, const Resource* whole, Resource* rest, unsigned flags, unsigned sms) {
  if (*count != 1 || sms > whole->sms) return INVALID_VALUE;
  groups[0] = (Resource){.type = whole->type, .sms = (sms + SM_GRANULE - 1) / SM_GRANULE * SM_GRANULE};
  return SUCCESS;
}

int cuDevResourceGenerateDesc(uintptr_t* description, const Resource* resources, unsigned count) {
  *description = resources[0].sms;
  return count == 1 && resources[0].type == RESOURCE_TYPE_SM ? SUCCESS : INVALID_VALUE;
}

int cuGreenCtxCreate(uintptr_t* context, uintptr_t description, int device, unsigned flags) {
  *context = 1000 * device + description;
  return flags == GREEN_CTX_DEFAULT_STREAM ? check(device) : INVALID_VALUE;
}

int cuGreenCtxStreamCreate(uintptr_t* stream, uintptr_t context, unsigned flags, int priority) {
  *stream = context;
  return flags == STREAM_NON_BLOCKING ? SUCCESS : INVALID_VALUE;
}

// TMA descriptors. Each is the list of what its encoder was given, as 32 integers.
typedef struct { int values[32]; int count; } List;

static void add(List* list, int value) { list->values[list->count++] = value; }
#define ADD_ALL(list, array, count) for (unsigned i = 0; i < (count); i++) add(list, (array)[i])

static List tensor(int type, unsigned rank, uintptr_t address, const uint64_t* sizes, const uint64_t* strides) {
  List list = {{type, rank, address}, 3};
  ADD_ALL(&list, sizes, rank);
  ADD_ALL(&list, strides, rank - 1);
  return list;
}

static int finish(void* map, List* list, int interleave, int swizzle, int promotion, int fill) {
  ADD_ALL(list, ((int[]){interleave, swizzle, promotion, fill}), 4);
  memcpy(map, list->values, sizeof list->values);
  return list->values[2] % 16 ? INVALID_VALUE : SUCCESS;
}

int cuTensorMapEncodeTiled(void* map, int type, unsigned rank, uintptr_t address, const uint64_t* sizes, const uint64_t* strides,
                           const unsigned* box, const unsigned* steps, int interleave, int swizzle, int promotion, int fill) {
  List list = tensor(type, rank, address, sizes, strides);
  ADD_ALL(&list, box, rank);
  ADD_ALL(&list, steps, rank);
  return finish(map, &list, interleave, swizzle, promotion, fill);
}

int cuTensorMapEncodeIm2col(void* map, int type, unsigned rank, uintptr_t address, const uint64_t* sizes, const uint64_t* strides,
                            const int* lower, const int* upper, unsigned channels, unsigned pixels, const unsigned* steps,
                            int interleave, int swizzle, int promotion, int fill) {
  List list = tensor(type, rank, address, sizes, strides);
  ADD_ALL(&list, lower, rank - 2);
  ADD_ALL(&list, upper, rank - 2);
  add(&list, channels);
  add(&list, pixels);
  ADD_ALL(&list, steps, rank);
  return finish(map, &list, interleave, swizzle, promotion, fill);
}
