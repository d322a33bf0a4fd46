/* Element-wise reductions with NumPy's semantics, in one summation order. */
#ifndef MPICOLL_KERNELS_H
#define MPICOLL_KERNELS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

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

/* The rest is for exact_sum.c. */

union double_bits {
    double value;
    uint64_t bits;
};

static inline double double_of(uint64_t bits) { return (union double_bits){.bits = bits}.value; }
static inline uint64_t bits_of_double(double x) { return (union double_bits){.value = x}.bits; }

/* Exponent fields: at most that of the least value that is not zero, and that of the greatest. */
void kernels_span(int fields[2], const double *values, size_t count);

enum { SLICE_BITS = 52 };

/* A ruler is 1.5 * 2^52 of some unit, and adding it to a value of up to 2^51 units rounds that to a
 * whole number of them. Takes those off the values, for each ruler in turn, and counts them. */
void kernels_slice(int64_t totals[2], double *rest, const double *values, size_t count,
                   const double rulers[2]);

#endif
