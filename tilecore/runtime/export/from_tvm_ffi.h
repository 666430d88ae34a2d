/* A call through tvm-ffi brings DLPack tensors. The caller's framework supplies the stream and the workspace. */
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

enum { TC_RAISED = -4 }; /* tvm-ffi has the error already */

static inline int tc_provide(tc_call *call, int64_t bytes) {
  call->stream = TVMFFIEnvGetStream(call->device_type, call->device);
  if (!bytes) return 0;
  if (call->device_type == TC_CPU) {
    if (posix_memalign(&call->owner, TC_WORKSPACE_ALIGNMENT, bytes))
      return TC_FAIL(TC_CANNOT_RUN, "there is no memory for a workspace of %lld bytes", (long long)bytes);
    call->workspace = call->owner;
    return 0;
  }
  /* torch's allocator: it reuses memory in the stream's order, and keeps that of a graph for the graph. */
  if (!TVMFFIEnvGetDLPackManagedTensorAllocator())
    return TC_FAIL(TC_CANNOT_RUN,
                   "it needs a workspace, and its tensors bring no allocator; those of torch 2.10 and later do");
  DLTensor wanted = {.device = {call->device_type, call->device}, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = &bytes};
  if (TVMFFIEnvTensorAlloc(&wanted, &call->owner)) return TC_RAISED;
  const DLTensor *made = (DLTensor *)((TVMFFIObject *)call->owner + 1);
  call->workspace = (char *)made->data + made->byte_offset;
  return 0;
}

static inline int tc_wrong_dtype(tc_call *call, const tc_parameter *parameter, DLDataType found) {
  TVMFFIAny text = {0};
  if (TVMFFIDataTypeToString(&found, &text)) return TC_RAISED;
  bool is_small = text.type_index == kTVMFFISmallStr;
  TVMFFIByteArray name =
      is_small ? (TVMFFIByteArray){text.v_bytes, text.small_str_len} : *(TVMFFIByteArray *)(text.v_obj + 1);
  int status =
      TC_REFUSE("%s must have the dtype %s, not %.*s", parameter->name, parameter->dtype, (int)name.size, name.data);
  if (!is_small) TVMFFIObjectDecRef(text.v_obj);
  return status;
}

static inline int tc_read_layout(tc_call *call, const tc_parameter *parameter, const DLTensor *tensor,
                                 tc_layout *layout) {
  DLDataType dtype = tensor->dtype;
  bool is_packed = parameter->bits == 4, is_byte = dtype.code <= kDLUInt && dtype.bits == 8 && dtype.lanes == 1;
  if (!(dtype.code == parameter->code && dtype.bits == parameter->bits && dtype.lanes == 1 + is_packed) &&
      !(is_packed && is_byte))
    return tc_wrong_dtype(call, parameter, dtype);
  if (tensor->ndim != parameter->rank)
    return TC_REFUSE("%s must have %d dimensions, and has %d", parameter->name, parameter->rank, tensor->ndim);
  for (int64_t axis = tensor->ndim - 1, dense = 1; axis >= 0; dense *= tensor->shape[axis--]) {
    layout->shape[axis] = tensor->shape[axis];
    layout->strides[axis] = tensor->strides ? tensor->strides[axis] : dense;
  }
  return 0;
}

/* Fills in the parameters' values and layouts. `known` says which were given, and later which sizes were found. */
static inline int tc_read(tc_call *call, const TVMFFIAny *arguments, int count, tc_layout *given, bool *known) {
  const tc_parameter *all = call->program->parameters, *placed = NULL;
  if (count != call->program->count) {
    int status = TC_REFUSE("expected %d arguments, outputs included (", call->program->count);
    for (int at = 0; at < call->program->count; at++) tc_say("%s%s", at ? ", " : "", all[at].name);
    return tc_say("), got %d", count), status;
  }
  for (int at = 0; at < count; at++) {
    const TVMFFIAny *argument = &arguments[at];
    const tc_parameter *parameter = &all[at];
    int type = argument->type_index;
    const DLTensor *tensor = type == kTVMFFITensor        ? (DLTensor *)(argument->v_obj + 1)
                             : type == kTVMFFIDLTensorPtr ? argument->v_ptr
                                                          : NULL;
    bool is_whole = type == kTVMFFIInt || type == kTVMFFIBool, is_pointer = parameter->code == 1;
    known[at] = type != kTVMFFINone;
    if (parameter->kind == TC_FLOAT) {
      if (!is_whole && type != kTVMFFIFloat)
        return TC_REFUSE("%s must be a number (%s)", parameter->name, parameter->dtype);
      call->values[at] = tc_bits(is_whole ? (double)argument->v_int64 : argument->v_float64);
    } else if (parameter->kind == TC_INTEGER && !(tensor && is_pointer)) {
      if (!is_whole && !(is_pointer && type == kTVMFFIOpaquePtr))
        return TC_REFUSE("%s must be a whole number (%s)", parameter->name, parameter->dtype);
      call->values[at] = argument->v_int64;
    } else if (tensor) {
      if (parameter->kind != TC_INTEGER) TC_TRY(tc_read_layout(call, parameter, tensor, &given[at]));
      if (placed && ((int)tensor->device.device_type != call->device_type || tensor->device.device_id != call->device))
        return TC_REFUSE("%s is on another device than %s", parameter->name, placed->name);
      placed = parameter, call->device_type = tensor->device.device_type, call->device = tensor->device.device_id;
      call->values[at] = (intptr_t)tensor->data + tensor->byte_offset;
    } else if (known[at] || parameter->kind == TC_TENSOR) {
      return TC_REFUSE("%s must be a tensor%s", parameter->name, known[at] ? "" : ", not None; the kernel uses it");
    }
  }
  return 0;
}

/* Where there is no second element, torch's stride says nothing. */
static inline bool tc_is_arbitrary(tc_call *call, int tensor, int axis) {
  bool is_empty = false;
  for (int each = 0; each < call->program->parameters[tensor].rank; each++)
    is_empty |= !call->given[tensor].shape[each];
  return is_empty || call->given[tensor].shape[axis] == 1;
}

static inline int tc_finish(tc_call *call, int status) {
  if (call->owner && call->device_type == TC_CPU) free(call->owner);
  else if (call->owner) TVMFFIObjectDecRef(call->owner);
  const char *kind = status == TC_WRONG_ARGUMENT ? "ValueError"
                     : status == TC_ASSERTION    ? "AssertionError"
                                                 : "RuntimeError";
  if (status && status != TC_RAISED) TVMFFIErrorSetRaisedFromCStr(kind, tc_message);
  return status ? -1 : 0;
}
