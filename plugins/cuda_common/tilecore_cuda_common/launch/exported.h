/* Launching through the CUDA driver, which is opened at the first call. What is needed of cuda.h is declared here. */
#include <dlfcn.h>
#include <pthread.h>

#ifndef TILECORE_CUDA_DRIVER
#define TILECORE_CUDA_DRIVER "libcuda.so.1"
#endif

enum { TC_CUDA_PROCESSORS = 16, TC_CUDA_MAJOR = 75, TC_CUDA_MINOR = 76, TC_CUDA_MOST_SHARED_BYTES = 97 };
typedef struct {
  int id, pad;
  union {
    unsigned numbers[16];
    uint64_t align;
  } value;
} tc_cuda_attribute;
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  const tc_cuda_attribute *attributes;
  unsigned attribute_count;
} tc_cuda_config;
typedef struct {
  uint64_t words[16];
} __attribute__((aligned(128))) tc_cuda_map;

#define TC_CUDA_FUNCTIONS(F) \
  F(cuInit, unsigned) F(cuDriverGetVersion, int *) \
  F(cuGetErrorName, int, const char **) F(cuGetErrorString, int, const char **) \
  F(cuDeviceGet, int *, int) F(cuDeviceGetAttribute, int *, int, int) F(cuDevicePrimaryCtxRetain, void **, int) \
  F(cuCtxGetCurrent, void **) F(cuCtxGetId, void *, unsigned long long *) F(cuCtxGetDevice, int *) \
  F(cuCtxPushCurrent_v2, void *) F(cuCtxPopCurrent_v2, void **) \
  F(cuModuleLoadData, void **, const void *) F(cuModuleUnload, void *) \
  F(cuModuleGetGlobal_v2, int64_t *, size_t *, void *, const char *) \
  F(cuStreamIsCapturing, void *, int *) F(cuStreamGetId, void *, unsigned long long *) \
  F(cuModuleGetFunction, void **, void *, const char *) F(cuFuncSetAttribute, void *, int, int) \
  F(cuOccupancyMaxActiveBlocksPerMultiprocessor, int *, void *, int, size_t) \
  F(cuOccupancyMaxActiveClusters, int *, void *, const tc_cuda_config *) \
  F(cuTensorMapEncodeTiled, tc_cuda_map *, int, unsigned, void *, const int64_t *, const int64_t *, const unsigned *, \
    const unsigned *, int, int, int, int) \
  F(cuMemsetD8Async, unsigned long long, unsigned char, size_t, void *) \
  F(cuLaunchKernelEx, const tc_cuda_config *, void *, void **, void **)
#define TC_CUDA_DECLARE(name, ...) int (*name)(__VA_ARGS__);
static struct {
  TC_CUDA_FUNCTIONS(TC_CUDA_DECLARE)
  TC_CUDA_DECLARE(cuStreamGetGreenCtx, void *, void **) /* null before CUDA 12.4 */
  int version;
  bool is_open;
} tc_cuda;
static pthread_mutex_t tc_cuda_lock = PTHREAD_MUTEX_INITIALIZER; /* for what is done once; a launch does not take it */

/* What was fixed at export. */

typedef struct {
  int major, minor;
  bool is_specific; /* sm_90a, unlike sm_80, runs on no later GPU */
} tc_cuda_version;
typedef struct {
  const char *name;
  tc_cuda_config config; /* its grid is one cluster */
  bool needs_resident_blocks;
  int setting_count;
  const int *settings; /* attributes of the function, each followed by its value */
  const char *zeros;   /* the global that can stand in for a workspace which the kernel leaves zeroed, or NULL */
  int zeros_parameter, zeros_zeroing; /* that workspace's positions */
} tc_cuda_kernel;
typedef struct {
  int version_count;
  const tc_cuda_version *versions;
  const uint64_t *const *cubins; /* one for each version */
  int kernel_count;
  const tc_cuda_kernel *kernels;
} tc_cuda_module;

/* What is found at run time. These lists only grow. Nothing is unloaded, since a CUDA graph may launch it later. */

typedef struct tc_cuda_context {
  struct tc_cuda_context *next;
  int64_t key; /* the context's id, or -1 - ordinal for a device's primary context */
  void *handle;
  int device, major, minor, processors, most_shared_bytes;
  char name[48];
} tc_cuda_context;
typedef struct {
  void *handle;
  int resident_blocks;
  int64_t zeros;
} tc_cuda_function;
typedef struct tc_cuda_loaded {
  struct tc_cuda_loaded *next;
  const tc_cuda_context *context;
  unsigned long long owner; /* 1 + the id of the stream that owns the module's zeros, or 0 */
  tc_cuda_function functions[];
} tc_cuda_loaded;
static tc_cuda_context *tc_cuda_contexts;

/* What each call works out. */

typedef struct {
  tc_cuda_map *map;
  int type, rank;
  int64_t address, extents[5], byte_strides[5];
  unsigned box[5], element_strides[5];
  int interleave, swizzle, l2_promotion, fill;
  uint64_t wrong_bits; /* that an old driver sets in the map's second word */
} tc_cuda_encoding;
typedef struct {
  int64_t grid[3];
  void **parameters;
  int encoding_count;
  const tc_cuda_encoding *encodings;
  int zeroing_count;
  const int64_t *zeroings; /* addresses, each followed by its bytes */
} tc_cuda_work;

static inline int tc_cuda_check(tc_call *call, const char *function, int status) {
  if (!status) return 0;
  const char *name = NULL, *meaning = NULL;
  tc_cuda.cuGetErrorName(status, &name), tc_cuda.cuGetErrorString(status, &meaning);
  return TC_FAIL(status, "%s failed with %s (%d): %s", function, name ? name : "an error", status,
                 meaning ? meaning : "");
}
#define TC_CUDA(function, ...) tc_cuda_check(call, #function, tc_cuda.function(__VA_ARGS__))
#define TC_CUDA_ALONE(step) (pthread_mutex_lock(&tc_cuda_lock), tc_cuda_unlock(step))
static inline int tc_cuda_unlock(int status) { return pthread_mutex_unlock(&tc_cuda_lock), status; }

static inline int tc_cuda_open(tc_call *call) {
  if (tc_cuda.is_open) return 0;
  void *library = dlopen(TILECORE_CUDA_DRIVER, RTLD_NOW), *found;
  if (!library) return TC_FAIL(TC_CANNOT_RUN, "cannot load the CUDA driver: %s", dlerror());
#define TC_CUDA_FIND(name) (found = dlsym(library, #name), memcpy(&tc_cuda.name, &found, sizeof found), found)
#define TC_CUDA_NEED(name, ...) \
  if (!TC_CUDA_FIND(name)) \
    return TC_FAIL(TC_CANNOT_RUN, "the CUDA driver lacks " #name "; it takes one for CUDA 12 or later");
  TC_CUDA_FUNCTIONS(TC_CUDA_NEED)
  (void)TC_CUDA_FIND(cuStreamGetGreenCtx);
  TC_TRY(TC_CUDA(cuInit, 0));
  TC_TRY(TC_CUDA(cuDriverGetVersion, &tc_cuda.version));
  __atomic_store_n(&tc_cuda.is_open, true, __ATOMIC_RELEASE);
  return 0;
}

static inline tc_cuda_context *tc_cuda_context_of(int64_t key) {
  tc_cuda_context *each = __atomic_load_n(&tc_cuda_contexts, __ATOMIC_ACQUIRE);
  while (each && each->key != key) each = each->next;
  return each;
}

static inline int tc_cuda_add_context(tc_call *call, int64_t key, void *current) {
  if ((call->place = tc_cuda_context_of(key))) return 0;
  tc_cuda_context made = {.next = tc_cuda_contexts, .key = key, .handle = current};
  TC_TRY(current ? TC_CUDA(cuCtxGetDevice, &made.device) : TC_CUDA(cuDeviceGet, &made.device, call->device));
  if (!current) TC_TRY(TC_CUDA(cuDevicePrimaryCtxRetain, &made.handle, made.device));
  TC_TRY(TC_CUDA(cuDeviceGetAttribute, &made.major, TC_CUDA_MAJOR, made.device));
  TC_TRY(TC_CUDA(cuDeviceGetAttribute, &made.minor, TC_CUDA_MINOR, made.device));
  TC_TRY(TC_CUDA(cuDeviceGetAttribute, &made.processors, TC_CUDA_PROCESSORS, made.device));
  TC_TRY(TC_CUDA(cuDeviceGetAttribute, &made.most_shared_bytes, TC_CUDA_MOST_SHARED_BYTES, made.device));
  snprintf(made.name, sizeof made.name, "this GPU, an sm_%d%d", made.major, made.minor);
  if (!(call->place = malloc(sizeof made))) return TC_FAIL(TC_CANNOT_RUN, "out of memory");
  __atomic_store_n(&tc_cuda_contexts, (tc_cuda_context *)memcpy(call->place, &made, sizeof made), __ATOMIC_RELEASE);
  return 0;
}

/* Tensors name a device, and mean its primary context, which is torch's. Bare pointers mean the current context. */
static inline int tc_cuda_find_context(tc_call *call) {
  if (!__atomic_load_n(&tc_cuda.is_open, __ATOMIC_ACQUIRE)) TC_TRY(TC_CUDA_ALONE(tc_cuda_open(call)));
  int64_t key = -1 - call->device;
  void *current = NULL;
  if (call->device_type == TC_ANY_DEVICE) {
    unsigned long long id; /* a new context may have the address of one that was destroyed, but never its id */
    TC_TRY(TC_CUDA(cuCtxGetCurrent, &current));
    if (!current)
      return TC_FAIL(TC_CANNOT_RUN, "this thread has no CUDA context; call cudaSetDevice or cuCtxSetCurrent");
    TC_TRY(TC_CUDA(cuCtxGetId, current, &id));
    key = id & INT64_MAX;
  }
  return (call->place = tc_cuda_context_of(key)) ? 0 : TC_CUDA_ALONE(tc_cuda_add_context(call, key, current));
}

static inline const uint64_t *tc_cuda_cubin(const tc_cuda_module *module, const tc_cuda_context *gpu) {
  for (int at = 0; at < module->version_count; at++) {
    tc_cuda_version made = module->versions[at];
    if (made.major == gpu->major && (made.is_specific ? made.minor == gpu->minor : made.minor <= gpu->minor))
      return module->cubins[at];
  }
  return NULL;
}

static inline bool tc_cuda_fits(tc_call *call, const tc_cuda_module *module) {
  if (call->device_type != TC_CUDA && call->device_type != TC_ANY_DEVICE) return false;
  if (!call->place && (call->unreachable || (call->unreachable = tc_cuda_find_context(call)))) return false;
  const tc_cuda_context *context = call->place;
  call->where = context->name;
  if (!tc_cuda_cubin(module, context)) return false;
  if (call->device_type == TC_ANY_DEVICE) call->device_type = TC_CUDA, call->device = context->device;
  return true;
}

static inline int tc_cuda_prepare(tc_call *call, const tc_cuda_kernel *kernel, void *module, tc_cuda_function *made) {
  const tc_cuda_context *context = call->place;
  const tc_cuda_config *config = &kernel->config;
  if (config->shared_bytes > (unsigned)context->most_shared_bytes)
    return TC_FAIL(TC_CANNOT_RUN,
                   "%s needs %u bytes of shared memory, and %s, gives a block %d; export it for that target",
                   kernel->name, config->shared_bytes, context->name, context->most_shared_bytes);
  TC_TRY(TC_CUDA(cuModuleGetFunction, &made->handle, module, kernel->name));
  if (kernel->zeros && tc_cuda.cuModuleGetGlobal_v2(&made->zeros, NULL, module, kernel->zeros)) made->zeros = 0;
  for (int at = 0; at < kernel->setting_count; at++)
    TC_TRY(TC_CUDA(cuFuncSetAttribute, made->handle, kernel->settings[2 * at], kernel->settings[2 * at + 1]));
  if (!kernel->needs_resident_blocks) return 0;
  int cluster = config->grid[0] * config->grid[1] * config->grid[2], count;
  TC_TRY(cluster > 1 ? TC_CUDA(cuOccupancyMaxActiveClusters, &count, made->handle, config)
                     : TC_CUDA(cuOccupancyMaxActiveBlocksPerMultiprocessor, &count, made->handle, config->block[0],
                               config->shared_bytes));
  made->resident_blocks = tc_max(count * (cluster > 1 ? cluster : context->processors), cluster);
  return 0;
}

static inline tc_cuda_loaded *tc_cuda_loaded_in(tc_cuda_loaded **list, const void *context) {
  tc_cuda_loaded *each = __atomic_load_n(list, __ATOMIC_ACQUIRE);
  while (each && each->context != context) each = each->next;
  return each;
}

static inline int tc_cuda_add_module(tc_call *call, const tc_cuda_module *module, tc_cuda_loaded **list) {
  const tc_cuda_context *context = call->place;
  if (tc_cuda_loaded_in(list, context)) return 0;
  TC_TRY(TC_CUDA(cuCtxPushCurrent_v2, context->handle));
  tc_cuda_loaded *made = calloc(1, sizeof *made + module->kernel_count * sizeof made->functions[0]);
  void *handle = NULL, *popped;
  int status = made ? TC_CUDA(cuModuleLoadData, &handle, tc_cuda_cubin(module, context))
                    : TC_FAIL(TC_CANNOT_RUN, "out of memory");
  for (int at = 0; at < module->kernel_count && !status; at++)
    status = tc_cuda_prepare(call, &module->kernels[at], handle, &made->functions[at]);
  if (status && handle) tc_cuda.cuModuleUnload(handle);
  tc_cuda.cuCtxPopCurrent_v2(&popped);
  if (status) return free(made), status;
  made->next = *list, made->context = context;
  __atomic_store_n(list, made, __ATOMIC_RELEASE);
  return 0;
}

static inline int tc_cuda_load(tc_call *call, const tc_cuda_module *module, tc_cuda_loaded **list,
                               tc_cuda_loaded **loaded) {
  while (!(*loaded = tc_cuda_loaded_in(list, call->place)))
    TC_TRY(TC_CUDA_ALONE(tc_cuda_add_module(call, module, list)));
  return 0;
}

/* Two launches must not use the module's zeros at once. So the first stream to ask owns them, and no graph has them. */
static inline bool tc_cuda_owns_zeros(tc_call *call, tc_cuda_loaded *loaded) {
  int capturing = 0;
  unsigned long long id, owner = 0;
  if (call->stream && (tc_cuda.cuStreamIsCapturing(call->stream, &capturing) || capturing)) return false;
  if (tc_cuda.cuStreamGetId(call->stream, &id)) return false;
  return __atomic_compare_exchange_n(&loaded->owner, &owner, id + 1, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED) ||
         owner == id + 1;
}

static inline int tc_cuda_launch_one(tc_call *call, const tc_cuda_kernel *kernel, tc_cuda_loaded *loaded,
                                     tc_cuda_function *function, const tc_cuda_work *launch) {
  for (int at = 0; at < launch->encoding_count; at++) {
    const tc_cuda_encoding *e = &launch->encodings[at];
    TC_TRY(TC_CUDA(cuTensorMapEncodeTiled, e->map, e->type, e->rank, (void *)(intptr_t)e->address, e->extents,
                   e->byte_strides, e->box, e->element_strides, e->interleave, e->swizzle, e->l2_promotion, e->fill));
    e->map->words[1] &= ~e->wrong_bits;
  }
  for (int at = 0; at < launch->zeroing_count; at++) {
    int64_t address = launch->zeroings[2 * at], bytes = launch->zeroings[2 * at + 1];
    if (bytes && function->zeros && at == kernel->zeros_zeroing && tc_cuda_owns_zeros(call, loaded))
      launch->parameters[kernel->zeros_parameter] = &function->zeros;
    else if (bytes)
      TC_TRY(TC_CUDA(cuMemsetD8Async, address, 0, bytes, call->stream));
  }
  tc_cuda_config config = kernel->config;
  for (int axis = 0; axis < 3; axis++) config.grid[axis] = launch->grid[axis];
  config.stream = call->stream;
  return TC_CUDA(cuLaunchKernelEx, &config, function->handle, launch->parameters, NULL);
}

/* A green context of our device is a share of its SMs, with the primary's modules. The default stream is that of the
   current context, so to swap the context would leave the share, and its order. */
static inline bool tc_cuda_is_green(tc_call *call, const tc_cuda_context *context) {
  void *green = NULL;
  int device = -1;
  if (tc_cuda.cuStreamGetGreenCtx) tc_cuda.cuStreamGetGreenCtx(call->stream, &green), tc_cuda.cuCtxGetDevice(&device);
  return green && device == context->device;
}

static inline int tc_cuda_run(tc_call *call, const tc_cuda_module *module, tc_cuda_loaded *loaded,
                              const tc_cuda_work *launches, const int64_t *most_blocks) {
  for (int at = 0; at < module->kernel_count; at++) TC_TRY(tc_check_grid(call, launches[at].grid, most_blocks));
  void *current = NULL;
  TC_TRY(TC_CUDA(cuCtxGetCurrent, &current));
  bool is_elsewhere = current != loaded->context->handle && !(current && tc_cuda_is_green(call, loaded->context));
  if (is_elsewhere) TC_TRY(TC_CUDA(cuCtxPushCurrent_v2, loaded->context->handle));
  int status = 0;
  for (int at = 0; at < module->kernel_count && !status; at++)
    if (tc_has_blocks(launches[at].grid))
      status = tc_cuda_launch_one(call, &module->kernels[at], loaded, &loaded->functions[at], &launches[at]);
  if (is_elsewhere) tc_cuda.cuCtxPopCurrent_v2(&current);
  return status;
}
