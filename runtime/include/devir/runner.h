/* Runs the programs that `devir export-c` writes. Header-only, for C99 and C++.
 *
 * Include a program's own header and call its functions. Of this file only DevirError, the error codes and
 * devir_release are public.
 */
#ifndef DEVIR_RUNNER_H
#define DEVIR_RUNNER_H

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "shim.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Beside AOTI_TORCH_SUCCESS and DEVIR_ERROR_INVALID_ARGUMENT. */
#define DEVIR_ERROR_EXECUTION 0x01     /* a kernel met bad data, such as an index out of range */
#define DEVIR_ERROR_UNSUPPORTED 0x10   /* this CPU or this header cannot run the object file */
#define DEVIR_ERROR_OUT_OF_MEMORY 0x21 /* or out of threads */
#define DEVIR_ERROR_WEIGHTS 0x22       /* the file is missing, damaged or another program's */

/* Says why a call failed. Wherever one is asked for, NULL will do. */
typedef struct DevirError {
  char message[1024];
} DevirError;

/* Frees a result and zeroes it, so that a second release does nothing. */
static inline void devir_release(DevirTensor *result) {
  if (!result) return;
  free(result->sizes); /* They start the one block that a result has. */
  memset(result, 0, sizeof *result);
}

#define DEVIR_RUNNER_VERSION 1
#define DEVIR_ALIGNMENT 256
#define DEVIR_MAX_THREADS 1024

/* The host function is a list of instructions: an opcode, a count, and so many operands. Operands are slots
 * of the frame, except for `text`, an offset into the program's text, and those in <brackets>.
 * An opcode never changes its number, so that programs from earlier releases run with this header. */
enum {
  DEVIR_OP_END,
  DEVIR_OP_TENSOR,        /* slot <argument> text:name text:expected <dtype> <size or -1>... */
  DEVIR_OP_SCALAR,        /* slot <argument> */
  DEVIR_OP_LITERAL,       /* slot <word> */
  DEVIR_OP_DIM,           /* slot <argument> <dim> */
  DEVIR_OP_CHECK,         /* condition text (value text)... */
  DEVIR_OP_WEIGHT,        /* slot <offset> */
  DEVIR_OP_ARENA,         /* slot nbytes */
  DEVIR_OP_VIEW,          /* slot arena offset */
  DEVIR_OP_RESULT,        /* slot <result> nbytes <dtype> size... */
  DEVIR_OP_SCALAR_RESULT, /* slot <result> */
  DEVIR_OP_COPY,          /* target source nbytes */
  DEVIR_OP_LAUNCH,        /* <fault count> text... <command>... <0> */
  /* Arithmetic: slot operand... */
  DEVIR_OP_ADDI, DEVIR_OP_SUBI, DEVIR_OP_MULI, DEVIR_OP_FLOORDIVSI, DEVIR_OP_CEILDIVSI, DEVIR_OP_DIVSI,
  DEVIR_OP_REMSI, DEVIR_OP_MINSI, DEVIR_OP_MAXSI, DEVIR_OP_ANDI, DEVIR_OP_ORI, DEVIR_OP_XORI,
  DEVIR_OP_INDEX_CAST, DEVIR_OP_INDEX_CASTUI, DEVIR_OP_EXTUI, DEVIR_OP_SITOFP, DEVIR_OP_ADDF, DEVIR_OP_SUBF,
  DEVIR_OP_MULF, DEVIR_OP_DIVF, DEVIR_OP_NEGF, DEVIR_OP_SELECT, DEVIR_OP_CMPI_EQ, DEVIR_OP_CMPI_NE,
  DEVIR_OP_CMPI_SLT, DEVIR_OP_CMPI_SLE, DEVIR_OP_CMPI_SGT, DEVIR_OP_CMPI_SGE,
  DEVIR_OP_STATE,     /* slot <offset> */
  DEVIR_OP_SET_STATE, /* <offset> <offset of a weight> <nbytes> */
  DEVIR_OP_WRITTEN,   /* <argument> text:name <other argument>... */
  DEVIR_OP_FPTOSI
};

/* The one symbol of an object file. Its counts are the most that any entry needs. */
typedef struct DevirProgram {
  int64_t version, slots, arguments, results, weight_bytes;
  uint64_t weight_sums[2];
  const char *text;
  void *(*pool_create)(int64_t threads);
  int64_t (*run)(void *pool, int64_t *frame, const int64_t *commands);
  const int64_t *code;
} DevirProgram;

typedef union DevirValue {
  const DevirTensor *tensor;
  int64_t integer;
  double real;
} DevirValue;

typedef struct DevirOutput {
  DevirTensor tensor;
  DevirValue scalar;
} DevirOutput;

typedef struct DevirArena {
  void *block;
  int64_t nbytes;
} DevirArena;

typedef struct DevirModel {
  const DevirProgram *program;
  void *weights, *pool;
  pthread_mutex_t lock;
  DevirArena spare; /* The last call's, whose pages are already mapped. */
  DevirArena state;
  pthread_mutex_t turn; /* Held by whoever uses the state. */
} DevirModel;

typedef struct DevirCall {
  DevirModel *model;
  const DevirValue *arguments;
  DevirOutput *outputs;
  DevirError *error;
  int64_t *frame;
  void **copies; /* of the arguments that are not dense */
  DevirArena arena;
} DevirCall;

/* A macro, so that the compiler sees that it is never 0. */
#define devir_fail(error, code, ...) (devir_say(error, __VA_ARGS__), (code))

__attribute__((format(printf, 2, 3))) static inline void devir_say(DevirError *error, const char *format, ...) {
  va_list values;
  va_start(values, format);
  if (error) vsnprintf(error->message, sizeof error->message, format, values);
  va_end(values);
}

/* Adds `text` and, unless it is NULL, `number` to the message. */
static inline void devir_append(DevirError *error, const char *text, const int64_t *number) {
  if (!error) return;
  size_t used = strlen(error->message), room = sizeof error->message - used;
  if (number) snprintf(error->message + used, room, "%s%lld", text, (long long)*number);
  else snprintf(error->message + used, room, "%s", text);
}

static inline AOTITorchError devir_no_memory(DevirError *error, int64_t nbytes) {
  if (nbytes < 0) return devir_fail(error, DEVIR_ERROR_INVALID_ARGUMENT, "a tensor has a negative size");
  return devir_fail(error, DEVIR_ERROR_OUT_OF_MEMORY, "cannot allocate %lld bytes", (long long)nbytes);
}

/* A block that holds `before` bytes and then, at `devir_aligned`, `nbytes` more. */
static inline void *devir_allocate(int64_t before, int64_t nbytes) {
  return nbytes < 0 || nbytes > INT64_MAX / 2 ? NULL : malloc((size_t)(before + nbytes + DEVIR_ALIGNMENT));
}

static inline char *devir_aligned(void *block, int64_t before) {
  char *start = (char *)block + before;
  return start + (0 - (uintptr_t)start) % DEVIR_ALIGNMENT;
}

/* Copies a view's elements in row-major order, and returns the end of the copy. */
static inline char *devir_gather(char *target, const char *source, const DevirTensor *view, int64_t dim) {
  int64_t size = devir_dtype_size(view->dtype);
  if (dim == view->dim) return (char *)memcpy(target, source, (size_t)size) + size;
  for (int64_t i = 0; i < view->sizes[dim]; ++i)
    target = devir_gather(target, source + i * view->strides[dim] * size, view, dim + 1);
  return target;
}

static inline AOTITorchError devir_mismatch(DevirCall *call, const int64_t *op, const char *came) {
  const char *text = call->model->program->text;
  return devir_fail(call->error, DEVIR_ERROR_INVALID_ARGUMENT, "argument '%s': expected %s, got %s",
                    text + op[2], text + op[3], came);
}

static inline AOTITorchError devir_check_tensor(DevirCall *call, const int64_t *op, int64_t rank) {
  const DevirTensor *tensor = call->arguments[op[1]].tensor;
  if (!tensor) return devir_mismatch(call, op, "NULL");
  if (tensor->device_type != DEVIR_DEVICE_CPU) return devir_mismatch(call, op, "one on another device");
  if (tensor->dtype != op[4] || tensor->dim != rank) {
    int64_t dtype = tensor->dtype;
    devir_mismatch(call, op, "one");
    devir_append(call->error, " of rank ", &tensor->dim);
    devir_append(call->error, " with the dtype code ", &dtype);
    return DEVIR_ERROR_INVALID_ARGUMENT;
  }
  if (rank && !(tensor->sizes && tensor->strides)) return devir_mismatch(call, op, "NULL sizes or strides");
  for (int64_t i = 0; i < rank; ++i) {
    if (tensor->sizes[i] >= 0 && (op[5 + i] < 0 || op[5 + i] == tensor->sizes[i])) continue;
    devir_mismatch(call, op, "the shape ");
    for (i = 0; i < rank; ++i) devir_append(call->error, i ? ", " : "(", tensor->sizes + i);
    devir_append(call->error, ")", NULL);
    return DEVIR_ERROR_INVALID_ARGUMENT;
  }
  return AOTI_TORCH_SUCCESS;
}

static inline AOTITorchError devir_read_tensor(DevirCall *call, const int64_t *op, int64_t rank) {
  if (devir_check_tensor(call, op, rank)) return DEVIR_ERROR_INVALID_ARGUMENT;
  const DevirTensor *tensor = call->arguments[op[1]].tensor;
  for (int64_t i = 0; i < rank; ++i)
    if (tensor->sizes[i] == 0) return AOTI_TORCH_SUCCESS;

  int64_t size = devir_dtype_size(tensor->dtype), nbytes = size;
  int64_t first = tensor->storage_offset, last = first;
  bool dense = true, overflows = false;
  for (int64_t i = rank - 1; i >= 0 && !overflows; --i) {
    int64_t span, *end = tensor->strides[i] < 0 ? &first : &last;
    dense = dense && (tensor->sizes[i] == 1 || tensor->strides[i] == nbytes / size);
    overflows = __builtin_mul_overflow(tensor->sizes[i] - 1, tensor->strides[i], &span) ||
                __builtin_add_overflow(*end, span, end) ||
                __builtin_mul_overflow(nbytes, tensor->sizes[i], &nbytes);
  }
  if (overflows || !tensor->storage || first < 0 || last >= tensor->storage_size / size)
    return devir_mismatch(call, op, "a view that reaches outside its storage; check storage_size");

  char *data = (char *)tensor->storage + tensor->storage_offset * size;
  if (!dense || (uintptr_t)data % (uintptr_t)size) {
    void *copy = call->copies[op[1]] = devir_allocate(0, nbytes);
    if (!copy) return devir_no_memory(call->error, nbytes);
    devir_gather(devir_aligned(copy, 0), data, tensor, 0);
    data = devir_aligned(copy, 0);
  }
  call->frame[op[0]] = (intptr_t)data;
  return AOTI_TORCH_SUCCESS;
}

/* The bytes from the first to just past the last element of a tensor that devir_read_tensor has accepted. */
static inline void devir_span(const DevirTensor *tensor, uintptr_t span[2]) {
  int64_t size = devir_dtype_size(tensor->dtype), ends[2] = {tensor->storage_offset, tensor->storage_offset + 1};
  span[0] = span[1] = 0;
  for (int64_t i = 0; i < tensor->dim; ++i)
    if (tensor->sizes[i] == 0) return;
  for (int64_t i = 0; i < tensor->dim; ++i) ends[tensor->strides[i] > 0] += (tensor->sizes[i] - 1) * tensor->strides[i];
  for (int i = 0; i < 2; ++i) span[i] = (uintptr_t)tensor->storage + (uintptr_t)(ends[i] * size);
}

static inline AOTITorchError devir_check_written(DevirCall *call, const int64_t *op, int64_t count) {
  const char *problem = call->copies[op[0]] ? "is not dense and aligned" : NULL;
  uintptr_t own[2], other[2];
  devir_span(call->arguments[op[0]].tensor, own);
  for (int64_t i = 2; i < count; ++i) {
    devir_span(call->arguments[op[i]].tensor, other);
    if (own[0] < other[1] && other[0] < own[1]) problem = "overlaps another argument";
  }
  if (!problem) return AOTI_TORCH_SUCCESS;
  return devir_fail(call->error, DEVIR_ERROR_INVALID_ARGUMENT, "the program writes to '%s', which %s; pass a copy",
                    call->model->program->text + op[1], problem);
}

static inline AOTITorchError devir_make_result(DevirCall *call, const int64_t *op, int64_t rank) {
  DevirTensor *result = &call->outputs[op[1]].tensor;
  int64_t nbytes = call->frame[op[2]], before = 2 * rank * (int64_t)sizeof(int64_t);
  if (!(result->sizes = (int64_t *)devir_allocate(before, nbytes))) return devir_no_memory(call->error, nbytes);
  result->strides = result->sizes + rank;
  uint64_t stride = 1;
  for (int64_t i = rank - 1; i >= 0; --i) {
    result->sizes[i] = call->frame[op[4 + i]];
    result->strides[i] = (int64_t)stride;
    if (result->sizes[i] < 0) return devir_no_memory(call->error, -1);
    if (result->sizes[i] > 0) stride *= (uint64_t)result->sizes[i];
  }
  result->storage = devir_aligned(result->sizes, before);
  result->storage_size = nbytes;
  result->dim = rank;
  result->dtype = (int32_t)op[3];
  call->frame[op[0]] = (intptr_t)result->storage;
  return AOTI_TORCH_SUCCESS;
}

/* Exchanges `arena` with the one that the model keeps between calls. */
static inline void devir_swap_arena(DevirModel *model, DevirArena *arena) {
  pthread_mutex_lock(&model->lock);
  DevirArena spare = model->spare;
  model->spare = *arena;
  pthread_mutex_unlock(&model->lock);
  *arena = spare;
}

static inline AOTITorchError devir_reserve(DevirCall *call, const int64_t *op) {
  DevirArena *arena = &call->arena;
  int64_t nbytes = call->frame[op[1]];
  if (!arena->block || nbytes < 0 || arena->nbytes < nbytes) {
    free(arena->block);
    arena->nbytes = nbytes;
    if (!(arena->block = devir_allocate(0, nbytes))) return devir_no_memory(call->error, nbytes);
  }
  call->frame[op[0]] = (intptr_t)devir_aligned(arena->block, 0);
  return AOTI_TORCH_SUCCESS;
}

/* The same as devir/runtime/plan/scalars.py. Returns what is wrong, or NULL. */
static inline const char *devir_compute(int64_t opcode, const DevirValue *operands, DevirValue *out) {
  const char *overflow = "a size or scalar overflows 64 bits; pass smaller ones";
  int64_t a = operands[0].integer, b = operands[1].integer, *integer = &out->integer;
  double x = operands[0].real, y = operands[1].real;
  switch (opcode) {
  case DEVIR_OP_ADDI: return __builtin_add_overflow(a, b, integer) ? overflow : NULL;
  case DEVIR_OP_SUBI: return __builtin_sub_overflow(a, b, integer) ? overflow : NULL;
  case DEVIR_OP_MULI: return __builtin_mul_overflow(a, b, integer) ? overflow : NULL;
  case DEVIR_OP_DIVSI:
  case DEVIR_OP_REMSI:
    if (b == 0) return "the program divides a scalar by zero; pass a divisor that is not zero";
    if (opcode == DEVIR_OP_REMSI) *integer = b == -1 ? 0 : a % b;
    else if (a == INT64_MIN && b == -1) return overflow;
    else *integer = a / b;
    break;
  case DEVIR_OP_FLOORDIVSI:
  case DEVIR_OP_CEILDIVSI:
    if (a == INT64_MIN && b == -1) return overflow;
    *integer = b ? a / b : 0;
    if (b && a % b) *integer += ((a < 0) == (b < 0)) - (opcode == DEVIR_OP_FLOORDIVSI);
    break;
  case DEVIR_OP_MINSI: *integer = a < b ? a : b; break;
  case DEVIR_OP_MAXSI: *integer = a > b ? a : b; break;
  case DEVIR_OP_ANDI: *integer = a & b; break;
  case DEVIR_OP_ORI: *integer = a | b; break;
  case DEVIR_OP_XORI: *integer = a ^ b; break;
  case DEVIR_OP_INDEX_CAST:
  case DEVIR_OP_INDEX_CASTUI:
  case DEVIR_OP_EXTUI: *integer = a; break;
  case DEVIR_OP_SITOFP: out->real = (double)a; break;
  case DEVIR_OP_FPTOSI:
    if (!(x >= -9223372036854775808.0 && x < 9223372036854775808.0)) return overflow;
    *integer = (int64_t)x;
    break;
  case DEVIR_OP_ADDF: out->real = x + y; break;
  case DEVIR_OP_SUBF: out->real = x - y; break;
  case DEVIR_OP_MULF: out->real = x * y; break;
  case DEVIR_OP_DIVF: out->real = x / y; break;
  case DEVIR_OP_NEGF: out->real = -x; break;
  case DEVIR_OP_SELECT: *integer = a ? b : operands[2].integer; break;
  case DEVIR_OP_CMPI_EQ: *integer = a == b; break;
  case DEVIR_OP_CMPI_NE: *integer = a != b; break;
  case DEVIR_OP_CMPI_SLT: *integer = a < b; break;
  case DEVIR_OP_CMPI_SLE: *integer = a <= b; break;
  case DEVIR_OP_CMPI_SGT: *integer = a > b; break;
  case DEVIR_OP_CMPI_SGE: *integer = a >= b; break;
  default: return "the object file needs a newer devir/runner.h";
  }
  return NULL;
}

static inline AOTITorchError devir_step(DevirCall *call, int64_t opcode, int64_t count, const int64_t *op) {
  const DevirProgram *program = call->model->program;
  int64_t *frame = call->frame;
  switch (opcode) {
  case DEVIR_OP_TENSOR: return devir_read_tensor(call, op, count - 5);
  case DEVIR_OP_RESULT: return devir_make_result(call, op, count - 4);
  case DEVIR_OP_ARENA: return devir_reserve(call, op);
  case DEVIR_OP_WRITTEN: return devir_check_written(call, op, count);
  case DEVIR_OP_STATE: frame[op[0]] = (intptr_t)devir_aligned(call->model->state.block, 0) + op[1]; break;
  case DEVIR_OP_SCALAR: frame[op[0]] = call->arguments[op[1]].integer; break;
  case DEVIR_OP_SCALAR_RESULT: call->outputs[op[1]].scalar.integer = frame[op[0]]; break;
  case DEVIR_OP_LITERAL: frame[op[0]] = op[1]; break;
  case DEVIR_OP_DIM: frame[op[0]] = call->arguments[op[1]].tensor->sizes[op[2]]; break;
  case DEVIR_OP_WEIGHT: frame[op[0]] = (intptr_t)call->model->weights + op[1]; break;
  case DEVIR_OP_VIEW: frame[op[0]] = frame[op[1]] + frame[op[2]]; break;
  case DEVIR_OP_COPY:
    if (frame[op[2]] > 0) memmove((void *)frame[op[0]], (void *)frame[op[1]], (size_t)frame[op[2]]);
    break;
  case DEVIR_OP_CHECK:
    if (frame[op[0]]) break;
    if (call->error) call->error->message[0] = 0;
    for (int64_t i = 1; i < count; i += 2)
      devir_append(call->error, program->text + op[i], i + 1 < count ? frame + op[i + 1] : NULL);
    return DEVIR_ERROR_INVALID_ARGUMENT;
  case DEVIR_OP_LAUNCH:
    if (!program->run(call->model->pool, frame, op + 1 + op[0])) break;
    return devir_fail(call->error, DEVIR_ERROR_EXECUTION, "%s", program->text + op[frame[0]]);
  default: {
    DevirValue operands[3], result;
    for (int64_t i = 0; i < 3; ++i) operands[i].integer = i + 1 < count ? frame[op[i + 1]] : 0;
    const char *problem = devir_compute(opcode, operands, &result);
    if (problem) return devir_fail(call->error, DEVIR_ERROR_INVALID_ARGUMENT, "%s", problem);
    frame[op[0]] = result.integer;
  }
  }
  return AOTI_TORCH_SUCCESS;
}

/* Runs the entry whose code begins at `start`. `outputs` come zeroed. After a failure they hold no memory. */
static inline AOTITorchError devir_call_at(DevirModel *model, int64_t start, const DevirValue *arguments,
                                           DevirOutput *outputs, DevirError *error) {
  const DevirProgram *program = model->program;
  DevirCall call = {model, arguments, outputs, error, NULL, NULL, {NULL, 0}};
  call.frame = (int64_t *)calloc((size_t)(program->slots + program->arguments), sizeof(int64_t));
  if (!call.frame) return devir_no_memory(error, program->slots * 8);
  call.copies = (void **)(call.frame + program->slots);
  if (model->state.block) pthread_mutex_lock(&model->turn);
  devir_swap_arena(model, &call.arena);

  AOTITorchError status = AOTI_TORCH_SUCCESS;
  for (const int64_t *code = program->code + start; !status && code[0] != DEVIR_OP_END; code += 2 + code[1])
    status = devir_step(&call, code[0], code[1], code + 2);

  devir_swap_arena(model, &call.arena);
  if (model->state.block) pthread_mutex_unlock(&model->turn);
  free(call.arena.block);
  for (int64_t i = 0; i < program->arguments; ++i) free(call.copies[i]);
  for (int64_t i = 0; status && i < program->results; ++i) devir_release(&outputs[i].tensor);
  free(call.frame);
  return status;
}

/* What the headers of earlier releases call. */
static inline AOTITorchError devir_call(DevirModel *model, const DevirValue *arguments, DevirOutput *outputs,
                                        DevirError *error) {
  return devir_call_at(model, 0, arguments, outputs, error);
}

/* Zeroes the state, and runs the DEVIR_OP_SET_STATE instructions that begin at `start`. */
static inline void devir_reset(DevirModel *model, int64_t start) {
  if (!model || !model->state.block) return;
  char *state = devir_aligned(model->state.block, 0);
  pthread_mutex_lock(&model->turn);
  memset(state, 0, (size_t)model->state.nbytes);
  for (const int64_t *code = model->program->code + start; code[0] != DEVIR_OP_END; code += 2 + code[1])
    memcpy(state + code[2], (const char *)model->weights + code[3], (size_t)code[4]);
  pthread_mutex_unlock(&model->turn);
}

/* Reads rather than maps, so that weights that no call touches never count as this process's memory. */
static inline bool devir_sums_match(const DevirProgram *program, int file) {
  uint64_t words[2048], sum = 0, sum_of_sums = 0;
  int64_t nbytes = 0;
  for (ssize_t got; nbytes <= program->weight_bytes && (got = read(file, words, sizeof words)) > 0; nbytes += got)
    for (ssize_t i = 0; i < got / 8; ++i) sum_of_sums += sum += words[i];
  return nbytes == program->weight_bytes && sum == program->weight_sums[0] &&
         sum_of_sums == program->weight_sums[1];
}

static inline AOTITorchError devir_map_weights(DevirModel *model, const char *path, DevirError *error) {
  const char *problem = NULL;
  void *weights = NULL;
  int file = open(path, O_RDONLY);
  if (file >= 0 && !devir_sums_match(model->program, file))
    problem = "it is damaged, or was not exported with this object file";
  else if (file >= 0)
    weights = mmap(NULL, (size_t)model->program->weight_bytes, PROT_READ, MAP_PRIVATE, file, 0);
  if (file < 0 || weights == MAP_FAILED) problem = strerror(errno);
  if (file >= 0) close(file);
  if (problem) return devir_fail(error, DEVIR_ERROR_WEIGHTS, "cannot load '%s': %s", path, problem);
  model->weights = weights;
  return AOTI_TORCH_SUCCESS;
}

/* A pool's threads never end, so models share one for each number of threads. */
static inline void *devir_shared_pool(const DevirProgram *program, int threads) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static void *pools[DEVIR_MAX_THREADS + 1];
  pthread_mutex_lock(&lock);
  if (!pools[threads]) pools[threads] = program->pool_create(threads);
  void *pool = pools[threads];
  pthread_mutex_unlock(&lock);
  return pool;
}

static inline void devir_close(DevirModel *model) {
  if (!model) return;
  if (model->weights) munmap(model->weights, (size_t)model->program->weight_bytes);
  pthread_mutex_destroy(&model->lock);
  pthread_mutex_destroy(&model->turn);
  free(model->state.block);
  free(model->spare.block);
  free(model);
}

/* The N of the highest x86-64-vN that this CPU and its kernel support, or 0 on another architecture. */
static inline int devir_x86_level(void) {
#ifdef __x86_64__
  unsigned a, b, c, d, basic = 0, extended = 0, newer = 0, saved = 0;
  __get_cpuid(1, &a, &b, &basic, &d);
  __get_cpuid(0x80000001, &a, &b, &extended, &d);
  __get_cpuid_count(7, 0, &a, &newer, &c, &d);
  if (basic & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
  if (~basic & (bit_SSSE3 | bit_SSE4_2 | bit_POPCNT | bit_CMPXCHG16B)) return 1;
  if (~basic & (bit_FMA | bit_F16C | bit_MOVBE) || ~extended & bit_LZCNT ||
      ~newer & (bit_AVX2 | bit_BMI | bit_BMI2) || ~saved & 0x06)
    return 2;
  unsigned wide = bit_AVX512F | bit_AVX512BW | bit_AVX512CD | bit_AVX512DQ | (unsigned)bit_AVX512VL;
  return ~newer & wide || ~saved & 0xE0 ? 3 : 4;
#else
  return 0;
#endif
}

/* Fails unless this CPU has a dot-product extension, which is named as in a target. */
static inline AOTITorchError devir_require(const char *extension, DevirError *error) {
#ifdef __x86_64__
  unsigned a, b, c, d, first = 0, second = 0, third = 0;
  __get_cpuid_count(7, 0, &a, &b, &first, &third);
  __get_cpuid_count(7, 1, &second, &b, &c, &d);
  unsigned long bits = !strcmp(extension, "avx512vnni") ? first >> 11
                       : !strcmp(extension, "avxvnni")  ? second >> 4
                                                        : second >> 5; /* avx512bf16 */
  if (!strncmp(extension, "amx", 3)) {
    /* Linux saves AMX's tiles only for a process that has asked: arch_prctl(ARCH_REQ_XCOMP_PERM, 18). */
    long refused = 158;
    __asm__ volatile("syscall" : "+a"(refused) : "D"(0x1023L), "S"(18L) : "rcx", "r11", "memory");
    bits = refused ? 0 : third >> (strcmp(extension, "amx-bf16") ? 25 : 22);
  }
#else
  unsigned long bits = !strcmp(extension, "dotprod") ? getauxval(AT_HWCAP) >> 20 : getauxval(AT_HWCAP2) >> 14;
#endif
  if (bits & 1) return AOTI_TORCH_SUCCESS;
  return devir_fail(error, DEVIR_ERROR_UNSUPPORTED,
                    "this program's code needs %s, which this CPU lacks; export it with --target", extension);
}

static inline AOTITorchError devir_open(const DevirProgram *program, int x86_level, const char *path,
                                        int threads, DevirModel **out, DevirError *error) {
  if (program->version != DEVIR_RUNNER_VERSION)
    return devir_fail(error, DEVIR_ERROR_UNSUPPORTED, "the object file needs the headers exported with it");
  if (x86_level > devir_x86_level())
    return devir_fail(error, DEVIR_ERROR_UNSUPPORTED,
                      "this program's code is for x86-64-v%d, but this CPU is v%d; export it with --target",
                      x86_level, devir_x86_level());
  if (!path || !out) return devir_fail(error, DEVIR_ERROR_INVALID_ARGUMENT, "the path or the model is NULL");
  if (threads < 1 || threads > DEVIR_MAX_THREADS)
    return devir_fail(error, DEVIR_ERROR_INVALID_ARGUMENT, "threads is %d; use 1 to %d", threads,
                      DEVIR_MAX_THREADS);
  DevirModel *model = (DevirModel *)calloc(1, sizeof *model);
  if (!model) return devir_no_memory(error, sizeof *model);
  model->program = program;
  pthread_mutex_init(&model->lock, NULL);
  pthread_mutex_init(&model->turn, NULL);
  AOTITorchError status = devir_map_weights(model, path, error);
  if (!status && !(model->pool = devir_shared_pool(program, threads)))
    status = devir_fail(error, DEVIR_ERROR_OUT_OF_MEMORY, "cannot start %d threads; use fewer", threads);
  if (status) devir_close(model);
  else *out = model;
  return status;
}

/* Gives a model that was just opened its state. If there is no room for that, the model is closed. */
static inline AOTITorchError devir_open_state(DevirModel **model, int64_t nbytes, int64_t start, DevirError *error) {
  DevirArena state = {nbytes ? devir_allocate(0, nbytes) : NULL, nbytes};
  (*model)->state = state;
  devir_reset(*model, start);
  if (state.block || !nbytes) return AOTI_TORCH_SUCCESS;
  devir_close(*model);
  *model = NULL;
  return devir_no_memory(error, nbytes);
}

#ifdef __cplusplus
}
#endif

#endif /* DEVIR_RUNNER_H */
