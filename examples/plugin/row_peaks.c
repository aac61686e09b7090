/* An nxrt plugin with one op, example.plugin::RowPeak. For each row of a float32 matrix it gives
 * the largest element, times the attribute `scale`, and that element's column.
 *
 *   cc -shared -fPIC -O2 -I"$(python -c 'import nxrt; print(nxrt.get_include())')" \
 *      row_peaks.c -o librow_peaks.so
 */
#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "nxrt_plugin.h"

#define OK nxrt_status(NXRT_OK, NULL)

/* Exported, so that a test can see each object released exactly once. */
NXRT_EXPORT atomic_int live_factories, live_providers, live_kernels;

/* A plugin keeps its own state behind the struct that the host sees. */
typedef struct {
  NxrtKernel base;
  float scale;
} RowPeak;

static NxrtStatus output_shapes(NxrtKernel *self, const NxrtTensor *const *inputs,
                                NxrtTensor *const *outputs) {
  if (inputs[0]->rank != 2) return nxrt_status(NXRT_ERROR, "RowPeak takes a matrix");
  for (int i = 0; i < 2; i++) {
    outputs[i]->rank = 1;
    outputs[i]->shape[0] = inputs[0]->shape[0]; /* A symbolic size may be copied like any other. */
  }
  return OK;
}

static NxrtStatus execute(NxrtKernel *self, const NxrtTensor *const *inputs,
                          NxrtTensor *const *outputs) {
  int64_t rows = inputs[0]->shape[0], columns = inputs[0]->shape[1];
  const float *row = inputs[0]->data;
  float *peaks = outputs[0]->data;
  int64_t *places = outputs[1]->data;
  if (rows && !columns) return nxrt_status(NXRT_ERROR, "an empty row has no peak");
  for (int64_t i = 0; i < rows; i++, row += columns) {
    int64_t best = 0;
    for (int64_t j = 1; j < columns; j++)
      if (row[j] > row[best] || isnan(row[j])) best = j;
    peaks[i] = row[best] * ((RowPeak *)self)->scale;
    places[i] = best;
  }
  return OK;
}

static void release_kernel(NxrtKernel *self) {
  free(self);
  live_kernels--;
}

static NxrtStatus create_kernel(NxrtProvider *self, const NxrtNode *node, NxrtKernel **result) {
  float scale = 1;
  if (node->input_types[0] != NXRT_FLOAT32)
    return nxrt_status(NXRT_UNSUPPORTED, "RowPeak takes only float32");
  for (size_t i = 0; i < node->attribute_count; i++) {
    const NxrtAttribute *given = node->attributes[i];
    if (strcmp(given->name, "scale") || given->kind != NXRT_ATTRIBUTE_FLOATS || given->count != 1)
      return nxrt_status(NXRT_UNSUPPORTED, "the only attribute of RowPeak is the float `scale`");
    scale = *(const float *)given->data;
  }
  RowPeak *kernel = malloc(sizeof *kernel);
  if (!kernel) return nxrt_status(NXRT_ERROR, "out of memory");
  *kernel = (RowPeak){{sizeof(NxrtKernel), release_kernel, output_shapes, execute}, scale};
  *result = &kernel->base;
  live_kernels++;
  return OK;
}

/* The provider and the factory have no state, so one static struct serves for each. */
static void release_provider(NxrtProvider *self) { live_providers--; }
static NxrtProvider provider = {sizeof provider, release_provider, create_kernel};

static NxrtStatus create_provider(NxrtFactory *self, NxrtProvider **result) {
  *result = &provider;
  live_providers++;
  return OK;
}

static const int64_t output_types[] = {NXRT_FLOAT32, NXRT_INT64};
static const NxrtOp row_peak = {sizeof row_peak, "example.plugin", "RowPeak", 1, 2, output_types};
static const NxrtOp *const ops[] = {&row_peak};

static void release_factory(NxrtFactory *self) { live_factories--; }
static NxrtFactory factory = {
    .struct_size = sizeof factory,
    .release = release_factory,
    .device_count = 1,
    .op_count = 1,
    .ops = ops,
    .create_provider = create_provider,
};

static NxrtStatus create_factory(NxrtFactory **result) {
  *result = &factory;
  live_factories++;
  return OK;
}

NXRT_PLUGIN(create_factory, NXRT_CAP_SYMBOLIC_SIZES)
