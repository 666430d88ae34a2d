// Stands in for libcuda: it runs nothing, and records each launch. The structs are laid out as in cuda.h.
#include <dlpack/dlpack.h>
#include <elf.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, NOT_FOUND = 500, CLUSTER_SIZE = 912 };

typedef struct { int id; char pad[4]; union { char pad[64]; unsigned numbers[3]; uint64_t align; } value; } Attribute;
typedef struct { unsigned grid[3], block[3], shared; void *stream; Attribute *attributes; unsigned count; } Config;
typedef struct { int parameters, shared_limit, large_clusters, sizes[16]; unsigned digest; } Function;
typedef struct { int64_t head[12], parameters[16][16]; } Launch;

Launch launches[8];
int launch_count, modules_loaded, unsynchronized_unloads, next_status, capturing;
int capability = 90, most_shared_bytes = 200000;
static int synchronized;

// Each call that does work on the device adds a line with all of its arguments, unless the text is full.
char trace[1 << 16];
#define TRACE(...) ({ size_t used = strlen(trace); snprintf(trace + used, sizeof trace - used, __VA_ARGS__); })
static __thread void *contexts[8];
static __thread int depth;
#define PRIMARY ((void *)0x7000deadbeef)
#define NEEDS_CONTEXT if (contexts[depth] != PRIMARY) return INVALID_CONTEXT
// A green context of device 0, one of device 1, and an ordinary context of device 0 are 0x100, 0x101 and 0x200.
#define GREEN ((void *)0x100)
#define NEEDS_MODULES if (contexts[depth] != PRIMARY && contexts[depth] != GREEN) return INVALID_CONTEXT
void *launch_context;

int context_depth(void) { return depth; }
int cuInit(unsigned flags) { return 0; }
int cuGetErrorName(int status, const char **name) { *name = status == 701 ? "OUT_OF_RESOURCES" : 0; return 0; }
int cuGetErrorString(int status, const char **text) { *text = "from the mock"; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) {
  *value = which == 16 ? 10 : which == 75 ? capability / 10 : which == 76 ? capability % 10 : which == 97 ? most_shared_bytes : 0;
  return 0;
}
int cuCtxGetId(void *context, uint64_t *id) { *id = (uintptr_t)context + capability; return 0; }  // a new GPU, a new context
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = PRIMARY; return 0; }
int cuCtxGetCurrent(void **context) { *context = contexts[depth]; return 0; }
int cuCtxGetDevice(int *device) { *device = contexts[depth] == GREEN + 1; return 0; }
int cuStreamGetGreenCtx(void *stream, void **green) {
  *green = !stream && (uintptr_t)contexts[depth] >> 8 == 1 ? contexts[depth] : 0;
  return 0;
}
int cuCtxPushCurrent_v2(void *context) { contexts[++depth] = context; return 0; }
int cuCtxPopCurrent_v2(void **context) { *context = contexts[depth--]; return 0; }
int cuCtxSynchronize(void) { NEEDS_CONTEXT; synchronized = 1; return 0; }
int cuStreamIsCapturing(void *stream, int *status) { *status = capturing; return 0; }
int cuStreamGetId(void *stream, uint64_t *id) { *id = (uintptr_t)stream; return 0; }
int has_globals = 1;
char module_global[8];
int cuModuleGetGlobal_v2(void **address, size_t *bytes, void *module, const char *name) {
  NEEDS_CONTEXT;
  return has_globals ? *address = module_global, 0 : NOT_FOUND;
}
int cuModuleLoadData(void **module, const void *image) { NEEDS_CONTEXT; *module = (void *)image; modules_loaded++; return 0; }
int cuModuleUnload(void *module) { NEEDS_CONTEXT; modules_loaded--; unsynchronized_unloads += !synchronized; return 0; }

static const unsigned char *section(const char *image, const char *prefix, const char *name, size_t *size) {
  const Elf64_Ehdr *head = (void *)image;
  const Elf64_Shdr *all = (void *)(image + head->e_shoff);
  for (int at = 0; at < head->e_shnum; at++) {
    const char *title = image + all[head->e_shstrndx].sh_offset + all[at].sh_name;
    if (!strncmp(title, prefix, strlen(prefix)) && !strcmp(title + strlen(prefix), name))
      return *size = all[at].sh_size, (void *)(image + all[at].sh_offset);
  }
  return 0;
}

// A cubin states the size of each parameter. Without one, a function's name is the number of its parameters.
int cuModuleGetFunction(Function **function, const char *image, const char *name) {
  Function *made = *function = malloc(sizeof(Function));
  *made = (Function){atoi(name), 48 * 1024, 0};
  if (strncmp(image, ELFMAG, SELFMAG)) return 0;
  size_t size;
  const unsigned char *bytes = section(image, ".text.", name, &size);
  if (!bytes) return NOT_FOUND;
  while (size--) made->digest = made->digest * 31 + *bytes++;
  bytes = section(image, ".nv.info.", name, &size);
  // A record has a format, a kind and 16 bits, which in format 4 count the bytes that follow. Kind 0x17 is a parameter.
  for (const unsigned char *at = bytes; at < bytes + size; at += 4 + (at[0] == 4 ? *(uint16_t *)(at + 2) : 0))
    if (at[1] == 0x17) made->sizes[at[8]] = *(uint32_t *)(at + 12) >> 18, made->parameters++;
  return 0;
}

int cuFuncSetAttribute(Function *function, int which, int value) {
  if (which != 8 && which != 14) return INVALID_VALUE;
  *(which == 8 ? &function->shared_limit : &function->large_clusters) = value;
  return 0;
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, Function *function, int threads, size_t shared) {
  *blocks = 2048 / threads < most_shared_bytes / (shared + 1) ? 2048 / threads : most_shared_bytes / (shared + 1);
  return 0;
}

int cuOccupancyMaxActiveClusters(int *clusters, Function *function, const Config *config) {
  if (config->count < 1 || config->attributes[0].id != 4) return INVALID_VALUE;
  *clusters = 9 / config->attributes[0].value.numbers[0];
  return 0;
}

int driver_version = 13010, map_bits = 0;  // the latter are set in each map's second word

int cuDriverGetVersion(int *version) { return *version = driver_version, 0; }

// The "map" is the arguments: address, type, rank, swizzle, then five extents, four strides and three of the box.
// The words that a rank of 3 leaves over hold the other arguments, a byte each. Further axes are only traced.
int cuTensorMapEncodeTiled(int64_t *map, int type, unsigned rank, void *address, const uint64_t *extents,
                           const uint64_t *strides, const unsigned *box, const unsigned *steps, int interleave,
                           int swizzle, int promotion, int fill) {
  if ((uintptr_t)map % 64 || (uintptr_t)address % 16 || rank > 5) return INVALID_VALUE;
  TRACE("map of %p type %d options %d %d %d %d", address, type, interleave, swizzle, promotion, fill);
  memcpy(map, (int64_t[16]){(int64_t)address, type | map_bits, rank, swizzle}, 128);
  memcpy(map + 8, (char[]){interleave, promotion, fill}, 3);
  for (unsigned axis = 0; axis < rank; axis++) {
    if (!extents[axis] || (axis && strides[axis - 1] % 16)) return INVALID_VALUE;
    TRACE(" axis %lu %lu %u %u%s", extents[axis], axis ? strides[axis - 1] : 0, box[axis], steps[axis], axis + 1 < rank ? "" : "\n");
    if (axis >= 3) continue;
    ((char *)(map + 7))[axis] = steps[axis];
    map[4 + axis] = extents[axis];
    if (axis) map[8 + axis] = strides[axis - 1];
    map[13 + axis] = box[axis];
  }
  return 0;
}

int cuMemsetD8Async(void *address, unsigned char value, size_t bytes, void *stream) {
  NEEDS_MODULES;
  TRACE("fill %p with %d bytes %zu stream %lu\n", address, value, bytes, (uintptr_t)stream);
  memset(address, value, bytes);
  return 0;
}

int cuLaunchKernelEx(const Config *config, Function *function, void **parameters, void **extra) {
  NEEDS_MODULES;
  launch_context = contexts[depth];
  if (next_status) { int status = next_status; next_status = 0; return status; }
  const unsigned *grid = config->grid, *cluster = (unsigned[]){1, 1, 1};
  int cooperative = 0, early = 0;
  for (unsigned at = 0; at < config->count; at++) {
    if (config->attributes[at].id == 4) cluster = config->attributes[at].value.numbers;
    if (config->attributes[at].id == 2) cooperative = config->attributes[at].value.numbers[0];
    if (config->attributes[at].id == 6) early = config->attributes[at].value.numbers[0];
  }
  if (!grid[0] || !grid[1] || !grid[2] || grid[1] > 65535 || extra) return INVALID_VALUE;
  if (config->shared > function->shared_limit || config->block[1] != 1 || config->block[2] != 1) return INVALID_VALUE;
  if (cluster[0] * cluster[1] * cluster[2] > 8 && !function->large_clusters) return CLUSTER_SIZE;
  synchronized = 0;
  Launch *launch = &launches[__sync_fetch_and_add(&launch_count, 1) % 8];
  memcpy(launch->head, (int64_t[]){grid[0], grid[1], grid[2], config->block[0], config->shared, (int64_t)config->stream,
                                   cluster[0], cluster[1], cluster[2], cooperative, early, function->parameters}, 96);
  TRACE("launch %u limit %d %d attributes %u config", function->digest, function->shared_limit, function->large_clusters, config->count);
  for (int at = 0; at < 12; at++) TRACE(" %ld", launch->head[at]);
  for (int at = 0; at < function->parameters; at++) {
    int size = function->sizes[at];
    memset(launch->parameters[at], 0, 128);
    memcpy(launch->parameters[at], parameters[at], size ? size : 128);
    for (int word = 0; word == 0 || word * 8 < size; word++) TRACE(" 0x%lx", launch->parameters[at][word]);
  }
  TRACE("\n");
  return 0;
}

// In place of torch's allocator for GPU memory, which tvm-ffi hands to an exported function.
int allocations_alive, allocation_bytes;
char *allocation;

static void release(DLManagedTensorVersioned *tensor) { __sync_fetch_and_sub(&allocations_alive, 1), free(tensor->dl_tensor.data), free(tensor); }

int allocate(DLTensor *wanted, DLManagedTensorVersioned **made, void *context, void (*fail)(void *, const char *, const char *)) {
  if (wanted->device.device_type != kDLCUDA || wanted->shape[0] > 1 << 30) return fail(context, "MemoryError", "from the mock"), -1;
  __sync_fetch_and_add(&allocations_alive, 1), allocation_bytes = wanted->shape[0];
  *made = malloc(sizeof **made);
  **made = (DLManagedTensorVersioned){.version = {1, 0}, .deleter = release, .dl_tensor = *wanted};
  (*made)->dl_tensor.data = allocation = aligned_alloc(256, allocation_bytes);
  return 0;
}

// For a whole program in C. With MOCK_TRACE set, it ends by printing the trace.
int cuCtxSetCurrent(void *context) { contexts[depth] = context; return 0; }
int cuMemAlloc_v2(void **address, size_t bytes) { NEEDS_CONTEXT; return !(*address = aligned_alloc(256, bytes + 256)); }
int cuMemcpyHtoD_v2(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); return 0; }
int cuMemcpyDtoH_v2(void *to, const void *from, size_t bytes) { memcpy(to, from, bytes); return 0; }
int cuStreamCreate(void **stream, unsigned flags) { *stream = (void *)77; return 0; }
int cuStreamSynchronize(void *stream) { return 0; }
__attribute__((constructor)) static void start(void) { if (getenv("MOCK_TRACE")) most_shared_bytes = 232448; }
__attribute__((destructor)) static void end(void) { if (getenv("MOCK_TRACE")) fputs(trace, stderr); }
