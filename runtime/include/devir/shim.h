/* devir's runtime tensor, and AOTInductor's getters for it. Header-only, for C99 and C++.
 *
 * Every getter returns AOTI_TORCH_SUCCESS or, given a null tensor or a null output,
 * DEVIR_ERROR_INVALID_ARGUMENT, in which case it writes nothing.
 */
#ifndef DEVIR_SHIM_H
#define DEVIR_SHIM_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Device types and dtypes have PyTorch's codes. */
enum { DEVIR_DEVICE_CPU = 0, DEVIR_DEVICE_CUDA = 1 };

enum {
  DEVIR_UINT8 = 0,
  DEVIR_INT8 = 1,
  DEVIR_INT16 = 2,
  DEVIR_INT32 = 3,
  DEVIR_INT64 = 4,
  DEVIR_FLOAT16 = 5,
  DEVIR_FLOAT32 = 6,
  DEVIR_FLOAT64 = 7,
  DEVIR_BOOL = 11,
  DEVIR_BFLOAT16 = 15
};

/* A zero-initialized tensor is on the CPU, index 0. In Python, `tensor.handle` is the address of one. */
typedef struct DevirTensor {
  void *storage;
  int64_t storage_size;   /* bytes of the whole storage, not of the view */
  int64_t storage_offset; /* in elements */
  int64_t dim;
  int64_t *sizes;
  int64_t *strides; /* in elements */
  int32_t dtype;
  int32_t device_type;
  int32_t device_index; /* 0 for the CPU */
} DevirTensor;

typedef DevirTensor *AtenTensorHandle;
typedef int32_t AOTITorchError;

#define AOTI_TORCH_SUCCESS 0
#define DEVIR_ERROR_INVALID_ARGUMENT 0x12

/* The bytes of one element, or 0 for an unknown dtype. */
static inline int64_t devir_dtype_size(int32_t dtype) {
  switch (dtype) {
  case DEVIR_BOOL:
  case DEVIR_UINT8:
  case DEVIR_INT8:
    return 1;
  case DEVIR_INT16:
  case DEVIR_FLOAT16:
  case DEVIR_BFLOAT16:
    return 2;
  case DEVIR_INT32:
  case DEVIR_FLOAT32:
    return 4;
  case DEVIR_INT64:
  case DEVIR_FLOAT64:
    return 8;
  default:
    return 0;
  }
}

#define DEVIR_FIELD_GETTER(field, type)                                                        \
  static inline AOTITorchError aoti_torch_get_##field(const DevirTensor *tensor, type *out) { \
    if (!tensor || !out) return DEVIR_ERROR_INVALID_ARGUMENT;                                  \
    *out = tensor->field;                                                                      \
    return AOTI_TORCH_SUCCESS;                                                                 \
  }

DEVIR_FIELD_GETTER(storage_offset, int64_t) /* aoti_torch_get_storage_offset */
DEVIR_FIELD_GETTER(storage_size, int64_t)   /* aoti_torch_get_storage_size */
DEVIR_FIELD_GETTER(device_type, int32_t)    /* aoti_torch_get_device_type */
DEVIR_FIELD_GETTER(device_index, int32_t)   /* aoti_torch_get_device_index */
DEVIR_FIELD_GETTER(dim, int64_t)            /* aoti_torch_get_dim */
DEVIR_FIELD_GETTER(sizes, int64_t *)        /* aoti_torch_get_sizes */
DEVIR_FIELD_GETTER(strides, int64_t *)      /* aoti_torch_get_strides */
DEVIR_FIELD_GETTER(dtype, int32_t)          /* aoti_torch_get_dtype */

#undef DEVIR_FIELD_GETTER

/* The address of the view's first element, on the tensor's device. */
static inline AOTITorchError aoti_torch_get_data_ptr(const DevirTensor *tensor, void **out) {
  if (!tensor || !out) return DEVIR_ERROR_INVALID_ARGUMENT;
  int64_t offset = tensor->storage_offset * devir_dtype_size(tensor->dtype);
  *out = tensor->storage ? (char *)tensor->storage + offset : tensor->storage;
  return AOTI_TORCH_SUCCESS;
}

static inline AOTITorchError aoti_torch_get_numel(const DevirTensor *tensor, int64_t *out) {
  if (!tensor || !out) return DEVIR_ERROR_INVALID_ARGUMENT;
  int64_t numel = 1;
  for (int64_t i = 0; i < tensor->dim; ++i) numel *= tensor->sizes[i];
  *out = numel;
  return AOTI_TORCH_SUCCESS;
}

#ifdef __cplusplus
}
#endif

#endif /* DEVIR_SHIM_H */
