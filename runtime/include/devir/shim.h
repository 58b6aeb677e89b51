/* devir's runtime tensor, and AOTInductor's getters for it. Header-only, for C99 and C++.
 *
 * Every getter returns AOTI_TORCH_SUCCESS or, given a null tensor or a null output,
 * DEVIR_ERROR_INVALID_ARGUMENT, in which case it writes nothing.
 *
 * In C++ the getters are overloads, so they can stand beside PyTorch's own. Where PyTorch's shim.h is on
 * the include path, it supplies the names that cannot be overloaded, and AtenTensorHandle is PyTorch's.
 */
#ifndef DEVIR_SHIM_H
#define DEVIR_SHIM_H

#include <stdint.h>

#if defined(__cplusplus) && __cplusplus >= 201703L && !defined(DEVIR_WITHOUT_TORCH_SHIM)
#if __has_include(<torch/csrc/inductor/aoti_torch/c/shim.h>)
#include <torch/csrc/inductor/aoti_torch/c/shim.h>
#endif
#endif

#ifdef __cplusplus
extern "C++" {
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

#ifndef AOTI_TORCH_SHIM
typedef DevirTensor *AtenTensorHandle;
typedef int32_t AOTITorchError;

#define AOTI_TORCH_SUCCESS 0

static inline int32_t aoti_torch_device_type_cpu(void) { return DEVIR_DEVICE_CPU; }
static inline int32_t aoti_torch_device_type_cuda(void) { return DEVIR_DEVICE_CUDA; }

static inline int32_t aoti_torch_dtype_uint8(void) { return DEVIR_UINT8; }
static inline int32_t aoti_torch_dtype_int8(void) { return DEVIR_INT8; }
static inline int32_t aoti_torch_dtype_int16(void) { return DEVIR_INT16; }
static inline int32_t aoti_torch_dtype_int32(void) { return DEVIR_INT32; }
static inline int32_t aoti_torch_dtype_int64(void) { return DEVIR_INT64; }
static inline int32_t aoti_torch_dtype_float16(void) { return DEVIR_FLOAT16; }
static inline int32_t aoti_torch_dtype_float32(void) { return DEVIR_FLOAT32; }
static inline int32_t aoti_torch_dtype_float64(void) { return DEVIR_FLOAT64; }
static inline int32_t aoti_torch_dtype_bool(void) { return DEVIR_BOOL; }
static inline int32_t aoti_torch_dtype_bfloat16(void) { return DEVIR_BFLOAT16; }
#endif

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

/* A negative `dim` counts from the end, and one that is out of range is an invalid argument. */
#define DEVIR_DIM_GETTER(name, field)                                                                       \
  static inline AOTITorchError aoti_torch_get_##name(const DevirTensor *tensor, int64_t dim, int64_t *out) { \
    if (!tensor || !out || dim < -tensor->dim || dim >= tensor->dim) return DEVIR_ERROR_INVALID_ARGUMENT;   \
    *out = tensor->field[dim < 0 ? dim + tensor->dim : dim];                                                \
    return AOTI_TORCH_SUCCESS;                                                                              \
  }

DEVIR_DIM_GETTER(size, sizes)     /* aoti_torch_get_size */
DEVIR_DIM_GETTER(stride, strides) /* aoti_torch_get_stride */

#undef DEVIR_DIM_GETTER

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
