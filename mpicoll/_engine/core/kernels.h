/* Element-wise reductions with NumPy's semantics, in one summation order. */
#ifndef MPICOLL_KERNELS_H
#define MPICOLL_KERNELS_H

#include <stdbool.h>
#include <stddef.h>

/* The orders of OPS and REDUCIBLE in dtypes.py. */
enum op { OP_SUM, OP_PROD, OP_MIN, OP_MAX, OP_MEAN, OP_AND, OP_OR, OP_XOR, OP_COUNT };
enum element {
    BOOL, INT8, UINT8, INT16, UINT16, INT32, UINT32, INT64, UINT64,
    FLOAT16, BFLOAT16, FLOAT32, FLOAT64, COMPLEX64, COMPLEX128, ELEMENT_COUNT
};

/* Sizes are in bytes of the accumulator. `out` may equal an input, but not overlap it in part. */
typedef void combine_fn(void *out, const void *left, const void *right, size_t bytes);
typedef void convert_fn(void *out, const void *in, size_t bytes);
typedef void divide_fn(void *values, size_t bytes, int divisor);

struct reducer {
    combine_fn *combine;
    convert_fn *widen, *narrow; /* 16-bit floats accumulate in float32 */
    divide_fn *divide;          /* mean */
};

/* Picks the named kernels, or with NULL the best for this CPU. Returns their name, or NULL if
 * the CPU lacks them. */
const char *kernels_select(const char *name);

/* False if the element type does not take the op. */
bool reducer_find(struct reducer *reducer, enum element element, enum op op);

/* out = inputs[0] op inputs[1] op ... from the left. `out` may equal any input. */
void reducer_fold(const struct reducer *reducer, char *out, const char *const *inputs, int count,
                  size_t bytes, int divisor);

/* The fold of inputs[0..k] goes to out + k * stride, for every k. */
void reducer_prefixes(const struct reducer *reducer, char *out, size_t stride,
                      const char *const *inputs, int count, size_t bytes);

#endif
