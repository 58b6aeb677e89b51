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

#ifdef __cplusplus
}
#endif
