/* The ABI between nxrt and a native plugin. docs/plugins.md explains it.
 * Written by `python scripts/plugin_header.py`: do not edit.
 *
 * Set struct_size to sizeof the struct. The host releases each factory, provider and kernel that a
 * successful call handed over, once, and after everything that was created from it. */
#ifndef NXRT_PLUGIN_H
#define NXRT_PLUGIN_H

#include <stddef.h>
#include <stdint.h>

#define NXRT_ABI_MAJOR 1
#define NXRT_ABI_MINOR 0
#define NXRT_MAX_RANK 32

#define NXRT_OK 0
#define NXRT_ERROR 1
#define NXRT_UNSUPPORTED 2
#define NXRT_NEEDS_SIZES 3

#define NXRT_CAP_SYMBOLIC_SIZES 1

#define NXRT_ATTRIBUTE_INTS 1
#define NXRT_ATTRIBUTE_FLOATS 2
#define NXRT_ATTRIBUTE_STRING 3

#define NXRT_FLOAT32 1
#define NXRT_UINT8 2
#define NXRT_INT8 3
#define NXRT_UINT16 4
#define NXRT_INT16 5
#define NXRT_INT32 6
#define NXRT_INT64 7
#define NXRT_BOOL 9
#define NXRT_FLOAT16 10
#define NXRT_FLOAT64 11
#define NXRT_UINT32 12
#define NXRT_UINT64 13
#define NXRT_BFLOAT16 16

typedef struct NxrtStatus NxrtStatus;
typedef struct NxrtVersion NxrtVersion;
typedef struct NxrtTensor NxrtTensor;
typedef struct NxrtAttribute NxrtAttribute;
typedef struct NxrtOp NxrtOp;
typedef struct NxrtNode NxrtNode;
typedef struct NxrtKernel NxrtKernel;
typedef struct NxrtProvider NxrtProvider;
typedef struct NxrtFactory NxrtFactory;

/* A plain value. Make one with nxrt_status. */
struct NxrtStatus {
  size_t struct_size;
  /* Any code that is not listed above is an error. */
  int64_t code;
  char message[256];
};

struct NxrtVersion {
  size_t struct_size;
  uint32_t major;
  uint32_t minor;
  /* NXRT_CAP_ bits. */
  uint64_t capabilities;
};

/* Dense and row-major. It and all it points to are borrowed for one call. */
struct NxrtTensor {
  size_t struct_size;
  int64_t dtype;
  size_t rank;
  int64_t *shape;
  /* NULL in output_shapes. Never write to an input. */
  void *data;
};

/* A single number arrives as a list of one. */
struct NxrtAttribute {
  size_t struct_size;
  const char *name;
  int64_t kind;
  size_t count;
  /* int64_t, float, or char with a NUL after the last. */
  const void *data;
};

/* It must live as long as its factory. */
struct NxrtOp {
  size_t struct_size;
  const char *domain;
  const char *op_type;
  /* At least 1. A node may omit any input but the first. */
  size_t input_count;
  size_t output_count;
  /* NULL, or an entry of 0, means the first input's type. */
  const int64_t *output_types;
};

/* Borrowed for one call. */
struct NxrtNode {
  size_t struct_size;
  const NxrtOp *op;
  /* 0 for an omitted input. */
  const int64_t *input_types;
  size_t attribute_count;
  const NxrtAttribute *const *attributes;
};

/* Serves nodes with equal attributes and types. An omitted input is NULL. */
struct NxrtKernel {
  size_t struct_size;
  void (*release)(NxrtKernel *self);
  /* Sets each output's rank, and its shape, which has room for NXRT_MAX_RANK sizes. */
  NxrtStatus (*output_shapes)(NxrtKernel *self, const NxrtTensor *const *inputs, NxrtTensor *const *outputs);
  /* Runs without the GIL, on any thread, and on several at once. */
  NxrtStatus (*execute)(NxrtKernel *self, const NxrtTensor *const *inputs, NxrtTensor *const *outputs);
};

/* One for each session that uses the factory's ops. */
struct NxrtProvider {
  size_t struct_size;
  void (*release)(NxrtProvider *self);
  /* NXRT_UNSUPPORTED declines the node, with the message as the reason. */
  NxrtStatus (*create_kernel)(NxrtProvider *self, const NxrtNode *node, NxrtKernel **kernel);
};

struct NxrtFactory {
  size_t struct_size;
  void (*release)(NxrtFactory *self);
  /* 0 if the library cannot work on this machine. */
  size_t device_count;
  size_t op_count;
  const NxrtOp *const *ops;
  NxrtStatus (*create_provider)(NxrtFactory *self, NxrtProvider **provider);
};

static inline NxrtStatus nxrt_status(int64_t code, const char *message) {
  NxrtStatus status = {sizeof(NxrtStatus), code, {0}};
  for (size_t i = 0; message && message[i] && i + 1 < sizeof status.message; i++)
    status.message[i] = message[i];
  return status;
}

#ifdef _WIN32
#define NXRT_VISIBLE __declspec(dllexport)
#else
#define NXRT_VISIBLE __attribute__((visibility("default")))
#endif
#ifdef __cplusplus
#define NXRT_EXPORT extern "C" NXRT_VISIBLE
#else
#define NXRT_EXPORT NXRT_VISIBLE
#endif

/* The host calls nothing in a library that does not export the name NxrtNumbaAbi. */
NXRT_EXPORT void NxrtNumbaAbi(void);
NXRT_EXPORT NxrtStatus NxrtNegotiate(const NxrtVersion *host, NxrtVersion *plugin);
NXRT_EXPORT NxrtStatus NxrtCreateEpFactories(NxrtFactory **factories, size_t capacity, size_t *count);

/* Writes the exports of a plugin with one factory: NxrtStatus create(NxrtFactory **factory). */
#define NXRT_PLUGIN(create, capability_bits) \
  void NxrtNumbaAbi(void) {} \
  NxrtStatus NxrtNegotiate(const NxrtVersion *host, NxrtVersion *plugin) { \
    if (host->struct_size < sizeof *host || plugin->struct_size < sizeof *plugin) \
      return nxrt_status(NXRT_ERROR, "the host's NxrtVersion is too short"); \
    NxrtVersion ours = {sizeof ours, NXRT_ABI_MAJOR, NXRT_ABI_MINOR, (capability_bits)}; \
    *plugin = ours; \
    return nxrt_status(NXRT_OK, NULL); \
  } \
  NxrtStatus NxrtCreateEpFactories(NxrtFactory **factories, size_t capacity, size_t *count) { \
    if (capacity < 1) return nxrt_status(NXRT_ERROR, "the host has no room for a factory"); \
    NxrtStatus status = (create)(factories); \
    *count = status.code == NXRT_OK; \
    return status; \
  }

#endif
