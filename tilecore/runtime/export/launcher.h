/* What every exported launcher needs: the checks of a call, and its arithmetic. C99, with GCC's built-in functions. */
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wunused-function" /* no program needs them all */

/* A function returns 0, one of these, or a driver's own positive code. */
enum { TC_WRONG_ARGUMENT = -1, TC_CANNOT_RUN = -2, TC_ASSERTION = -3 };
enum { TC_ANY_DEVICE, TC_CPU, TC_CUDA }; /* as in DLPack */
enum { TC_WORKSPACE_ALIGNMENT = 256, TC_LOWEST_ADDRESS = 1 << 16 };
#define TC_TRY(step) \
  do { \
    int failure_ = (step); \
    if (failure_) return failure_; \
  } while (0)

typedef struct {
  const char *name, *dtype;
  enum { TC_TENSOR, TC_UNUSED_TENSOR, TC_FLOAT, TC_INTEGER } kind;
  int code, bits, rank; /* of a tensor; the code is DLPack's. An integer has the code 1 if it is a T.ptr */
  int64_t least, most;  /* of an integer */
} tc_parameter;

typedef struct {
  const char *name;
  int count, with_sizes; /* the dynamic sizes follow the parameters */
  const tc_parameter *parameters;
} tc_program;

/* It is counted as torch would, so 4-bit elements go in pairs. */
typedef struct {
  int64_t shape[TC_MOST_RANK], strides[TC_MOST_RANK];
} tc_layout;

typedef struct {
  const tc_program *program;
  int64_t *values;        /* each tensor's address and each number's bits */
  const tc_layout *given; /* by parameter, if the caller's tensors state their layouts */
  const bool *known;      /* and then, which parameters are not None */
  int device_type, device;
  void *stream, *workspace; /* once a variant is chosen, `tc_provide` sees to both */
  size_t workspace_bytes;
  void *owner;       /* of the workspace, if `tc_provide` allocated it */
  void *place;       /* the back end's record of the device */
  const char *where; /* the device, for messages */
  int unreachable;   /* the status with which a back end failed to reach the device */
  bool is_undefined; /* some arithmetic overflowed or divided by zero */
} tc_call;

static __thread char tc_message[1024];

__attribute__((format(printf, 1, 2))) static void tc_say(const char *format, ...) {
  size_t used = strlen(tc_message);
  va_list values;
  va_start(values, format);
  vsnprintf(tc_message + used, sizeof tc_message - used, format, values);
  va_end(values);
}

#define TC_FAIL(status, ...) (tc_message[0] = 0, tc_say("%s: ", call->program->name), tc_say(__VA_ARGS__), (status))
#define TC_REFUSE(...) TC_FAIL(TC_WRONG_ARGUMENT, __VA_ARGS__)

static inline void tc_say_tuple(const int64_t *numbers, int count) {
  tc_say("(");
  for (int at = 0; at < count; at++) tc_say("%s%lld", at ? ", " : "", (long long)numbers[at]);
  tc_say(")");
}

/* Ends a message with the call's scalars and dynamic sizes. */
static inline int tc_with_numbers(tc_call *call, int status) {
  for (int at = 0, said = 0; at < call->program->with_sizes; at++) {
    const tc_parameter *each = &call->program->parameters[at];
    if (each->kind == TC_INTEGER)
      tc_say("%s %s = %lld", said++ ? "," : ", with", each->name, (long long)call->values[at]);
  }
  return status;
}

/* Arithmetic. Whoever uses a result asks `tc_defined` or `tc_holds` first. */

#define TC_CHECKED(name) \
  static inline int64_t tc_##name(tc_call *call, int64_t a, int64_t b) { \
    call->is_undefined |= __builtin_##name##_overflow(a, b, &a); \
    return a; \
  }
TC_CHECKED(add)
TC_CHECKED(sub) TC_CHECKED(mul)

    static inline int64_t tc_undefined(tc_call *call) {
  call->is_undefined = true;
  return 0;
}
static inline int64_t tc_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t tc_max(int64_t a, int64_t b) { return a < b ? b : a; }
static inline int64_t tc_div(tc_call *call, int64_t a, int64_t b) {
  return b == 0 ? tc_undefined(call) : b == -1 ? tc_sub(call, 0, a) : a / b;
}
static inline int64_t tc_mod(tc_call *call, int64_t a, int64_t b) {
  return b == 0 ? tc_undefined(call) : b == -1 ? 0 : a % b;
}
static inline int64_t tc_floormod(tc_call *call, int64_t a, int64_t b) {
  int64_t rest = tc_mod(call, a, b);
  return rest && (rest ^ b) < 0 ? rest + b : rest;
}
static inline int64_t tc_floordiv(tc_call *call, int64_t a, int64_t b) {
  return tc_div(call, a, b) - (tc_floormod(call, a, b) != tc_mod(call, a, b));
}
static inline int64_t tc_shl(tc_call *call, int64_t a, int64_t b) {
  return b < 0 || b > 62 ? tc_undefined(call) : tc_mul(call, a, (int64_t)1 << b);
}
static inline int64_t tc_shr(tc_call *call, int64_t a, int64_t b) {
  return b < 0 ? tc_undefined(call) : a >> tc_min(b, 63);
}

static inline int tc_defined(tc_call *call, const char *what) {
  return call->is_undefined ? tc_with_numbers(call, TC_REFUSE("%s overflows or divides by zero", what)) : 0;
}

static inline bool tc_holds(tc_call *call, int64_t condition) {
  bool holds = condition && !call->is_undefined;
  call->is_undefined = false;
  return holds;
}

static inline int64_t tc_bits(double value) {
  int64_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

/* A double's bits as those of a narrower float, rounded to even. `limit` is its infinity, or its largest. */
static inline int64_t tc_narrow(int64_t bits, int exponent_bits, int fraction_bits, int64_t limit, int64_t nan) {
  const int64_t one = (int64_t)1 << 52, size = bits & INT64_MAX,
                sign = (int64_t)(bits < 0) << (exponent_bits + fraction_bits);
  if (size > 0x7ff * one) return sign | nan;
  int64_t exponent = size / one - 1024 + (1 << (exponent_bits - 1)), digits = size % one + one;
  int64_t dropped = tc_min(52 - fraction_bits + tc_max(1 - exponent, 0), 62); /* a subnormal keeps fewer digits */
  digits = (digits + ((int64_t)1 << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped;
  return sign | tc_min((tc_max(exponent - 1, 0) << fraction_bits) + digits, limit);
}

/* Checks. Tensors and numbers are named by their position among the parameters. */

static inline int tc_check_number(tc_call *call, int at) {
  const tc_parameter *number = &call->program->parameters[at];
  int64_t value = call->values[at];
  if (number->least <= value && value <= number->most) return 0;
  const char *problem = at >= call->program->count && value < 0 ? "is no size of type" : "does not fit";
  return TC_REFUSE("%s is %lld, which %s %s", number->name, (long long)value, problem, number->dtype);
}

/* A dimension such as 2 * n must fit the type of n. */
static inline int tc_check_extent(tc_call *call, int tensor, int size, int64_t extent) {
  const tc_parameter *all = call->program->parameters;
  if (extent <= all[size].most) return 0;
  return TC_REFUSE("%s has a dimension or stride of %lld, too much for %s; declare %s \"int64\"", all[tensor].name,
                   (long long)extent, all[size].dtype, all[size].name);
}

static inline int64_t tc_itemsize(const tc_call *call, int at) { return (call->program->parameters[at].bits + 7) / 8; }

/* The bytes from a tensor's first to its last. Axes whose strides are multiples of `period` do not count. */
static inline int64_t tc_span(tc_call *call, const tc_layout *layouts, int at, int64_t period) {
  int64_t itemsize = tc_itemsize(call, at), span = itemsize;
  for (int axis = 0; axis < call->program->parameters[at].rank; axis++)
    if (!layouts[at].shape[axis]) return 0;
  for (int axis = 0; axis < call->program->parameters[at].rank; axis++) {
    int64_t extent = layouts[at].shape[axis],
            stride = extent > 1 ? tc_mul(call, layouts[at].strides[axis], itemsize) : 0;
    if (stride < 0) tc_undefined(call);
    if (!period || stride % period) span = tc_add(call, span, tc_mul(call, extent - 1, stride));
  }
  return span;
}

static inline int tc_mismatch(tc_call *call, int at, const char *what, const int64_t *expected, const int64_t *found) {
  const tc_parameter *tensor = &call->program->parameters[at];
  int status = TC_REFUSE("%s must have the %s ", tensor->name, what);
  tc_say_tuple(expected, tensor->rank), tc_say(", not "), tc_say_tuple(found, tensor->rank);
  return tc_with_numbers(call, status);
}

/* The declared layout comes in elements, and is left as torch counts. */
static inline int tc_check_tensor(tc_call *call, tc_layout *layouts, int at) {
  const tc_parameter *tensor = &call->program->parameters[at];
  int64_t *shape = layouts[at].shape, *strides = layouts[at].strides, address = call->values[at];
  if (tensor->kind == TC_UNUSED_TENSOR && !(call->known ? call->known[at] : address)) return 0;
  bool splits_bytes = false;
  for (int axis = 0, last = tensor->rank - 1; axis <= last; axis++) {
    if (shape[axis] < 0) return tc_with_numbers(call, TC_REFUSE("%s would have a negative dimension", tensor->name));
    if (tensor->bits != 4) continue;
    splits_bytes |= axis == last ? strides[axis] != 1 : strides[axis] % 2 && shape[axis] > 1;
    if (axis == last) shape[axis] -= shape[axis] / 2;
    else strides[axis] /= 2;
  }
  const tc_layout *given = call->given ? &call->given[at] : &layouts[at];
  for (int axis = 0; axis < tensor->rank; axis++)
    if (given->shape[axis] != shape[axis]) return tc_mismatch(call, at, "shape", shape, given->shape);
  if (!tc_span(call, layouts, at, 0) && !call->is_undefined) return 0;
  if (call->is_undefined)
    return tc_with_numbers(call, TC_REFUSE("%s would be too large, or run backwards", tensor->name));
  if (splits_bytes)
    return TC_REFUSE("%s packs two elements to a byte, so its rows must be whole, dense bytes", tensor->name);
  for (int axis = 0; axis < tensor->rank; axis++)
    if (shape[axis] > 1 && given->strides[axis] != strides[axis])
      return tc_mismatch(call, at, "strides", strides, given->strides);
  /* A view of a tensor without memory has its offset in place of an address. */
  if (address < TC_LOWEST_ADDRESS) return TC_REFUSE("%s has no memory: it is null, or was freed", tensor->name);
  if (address % tc_itemsize(call, at)) return TC_REFUSE("%s is not aligned to the size of its elements", tensor->name);
  return 0;
}

/* Whether two tensors are the same elements in the same places. */
static inline bool tc_same(tc_call *call, const tc_layout *layouts, int a, int b) {
  bool same = call->values[a] == call->values[b] && tc_span(call, layouts, a, 0);
  for (int axis = 0; axis < call->program->parameters[a].rank; axis++) {
    int64_t extent = layouts[a].shape[axis];
    same &= extent == layouts[b].shape[axis] && (extent == 1 || layouts[a].strides[axis] == layouts[b].strides[axis]);
  }
  return same;
}

/* Tensors may interleave, as the left and right halves of a matrix do. They still share no byte if, modulo some stride
   (there, that of the rows), they lie in separate ranges. */
static inline int tc_check_apart(tc_call *call, const tc_layout *layouts, int written, int other) {
  const tc_parameter *all = call->program->parameters;
  int64_t distance = call->values[other] - call->values[written];
  int64_t first = tc_span(call, layouts, written, 0), second = tc_span(call, layouts, other, 0);
  if (!first || !second || distance >= first || -distance >= second) return 0;
  for (int turn = 0, at = written; turn < 2; turn++, at = other)
    for (int axis = 0; axis < all[at].rank; axis++) {
      int64_t period = layouts[at].shape[axis] > 1 ? layouts[at].strides[axis] * tc_itemsize(call, at) : 0;
      int64_t start = period ? tc_floormod(call, distance, period) : 0;
      if (start >= tc_span(call, layouts, written, period) && start + tc_span(call, layouts, other, period) <= period)
        return 0;
    }
  return TC_REFUSE(
      "%s is written, and overlaps %s in memory; pass tensors that are apart, or the very same tensor for "
      "both if they were exported with in_place",
      all[written].name, all[other].name);
}

/* Lays a workspace after the `total` bytes of those before it, and gives its offset. */
static inline int64_t tc_reserve(tc_call *call, int64_t *total, int bits, int rank, const int64_t *shape) {
  int64_t offset = *total, size = bits, unit = 8 * TC_WORKSPACE_ALIGNMENT;
  for (int axis = 0; axis < rank; axis++) size = shape[axis] < 0 ? tc_undefined(call) : tc_mul(call, size, shape[axis]);
  *total = tc_add(call, offset, tc_max(tc_add(call, size, unit - 1) / unit, 1) * TC_WORKSPACE_ALIGNMENT);
  return offset;
}

static inline bool tc_has_blocks(const int64_t *grid) { return grid[0] > 0 && grid[1] > 0 && grid[2] > 0; }

static inline int tc_check_grid(tc_call *call, const int64_t *grid, const int64_t *limits) {
  TC_TRY(tc_defined(call, "a size of the launch"));
  if (!tc_has_blocks(grid) || (grid[0] <= limits[0] && grid[1] <= limits[1] && grid[2] <= limits[2])) return 0;
  int status = TC_REFUSE("the grid is ");
  tc_say_tuple(grid, 3), tc_say(", beyond the limits "), tc_say_tuple(limits, 3);
  return tc_with_numbers(call, status);
}

static inline int tc_no_code(tc_call *call, const char *targets) {
  if (call->unreachable) return call->unreachable;
  const char *where = call->where ? call->where : call->device_type == TC_CPU ? "the CPU" : "the device of its tensors";
  return TC_FAIL(TC_CANNOT_RUN, "it was exported for %s, and has no code for %s", targets, where);
}
