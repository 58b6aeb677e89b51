/* Gives the header's inline getters names that ctypes can call. It compiles as C and as C++. */
#include <devir/shim.h>

#ifdef __cplusplus
extern "C" {
#endif

#define PROBE(name, type) \
  AOTITorchError get_##name(AtenTensorHandle tensor, type *out) { return aoti_torch_get_##name(tensor, out); }

PROBE(storage_offset, int64_t)
PROBE(storage_size, int64_t)
PROBE(device_type, int32_t)
PROBE(device_index, int32_t)
PROBE(data_ptr, void *)
PROBE(dim, int64_t)
PROBE(numel, int64_t)
PROBE(sizes, int64_t *)
PROBE(strides, int64_t *)
PROBE(dtype, int32_t)

AOTITorchError get_size(AtenTensorHandle tensor, int64_t dim, int64_t *out) {
  return aoti_torch_get_size(tensor, dim, out);
}

AOTITorchError get_stride(AtenTensorHandle tensor, int64_t dim, int64_t *out) {
  return aoti_torch_get_stride(tensor, dim, out);
}

#define CODE(name) \
  int32_t name(void) { return aoti_torch_##name(); }

CODE(device_type_cpu)
CODE(device_type_cuda)
CODE(dtype_uint8)
CODE(dtype_int8)
CODE(dtype_int16)
CODE(dtype_int32)
CODE(dtype_int64)
CODE(dtype_float16)
CODE(dtype_float32)
CODE(dtype_float64)
CODE(dtype_bool)
CODE(dtype_bfloat16)

#ifdef __cplusplus
}
#endif
