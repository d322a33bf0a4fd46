/* The loops, written for the compiler to vectorise. kernels.c includes this file once for each
 * instruction set, with NAME(x), UNFUSED(x) and TARGET defined. */

#define COMBINE(name, type, expression)                                                          \
    TARGET MAYBE_UNUSED static void NAME(name)(void *out, const void *left, const void *right,   \
                                               size_t bytes)                                     \
    {                                                                                            \
        INDEPENDENT for (size_t i = 0; i < bytes / sizeof(type); i++) {                          \
            type a = ((const type *)left)[i], b = ((const type *)right)[i];                      \
            ((type *)out)[i] = (type)(expression);                                               \
        }                                                                                        \
    }

/* Unsigned arithmetic wraps, and serves the signed types too. */
#define INTEGER(bits)                                                                            \
    COMBINE(sum_##bits, uint##bits##_t, a + b)                                                   \
    COMBINE(prod_##bits, uint##bits##_t, 1u * a * b)                                             \
    COMBINE(min_i##bits, int##bits##_t, a < b ? a : b)                                           \
    COMBINE(max_i##bits, int##bits##_t, a > b ? a : b)                                           \
    COMBINE(min_u##bits, uint##bits##_t, a < b ? a : b)                                          \
    COMBINE(max_u##bits, uint##bits##_t, a > b ? a : b)

#define COMBINE_COMPLEX(name, type, real, imaginary)                                             \
    TARGET MAYBE_UNUSED static void NAME(name)(void *out, const void *left, const void *right,   \
                                               size_t bytes)                                     \
    {                                                                                            \
        INDEPENDENT for (size_t i = 0; i < bytes / sizeof(type); i += 2) {                       \
            type ar = ((const type *)left)[i], ai = ((const type *)left)[i + 1];                 \
            type br = ((const type *)right)[i], bi = ((const type *)right)[i + 1];               \
            ((type *)out)[i] = real;                                                             \
            ((type *)out)[i + 1] = imaginary;                                                    \
        }                                                                                        \
    }

/* NumPy orders complex numbers by real part, then imaginary; the first NaN wins. */
#define KEEPS_LEFT(beats)                                                                        \
    (ar != ar || ai != ai || (ar beats br && bi == bi) || (ar == br && (ai beats bi || ai == bi)))

#define FLOATING(type)                                                                           \
    COMBINE(sum_##type, type, a + b)                                                             \
    COMBINE(prod_##type, type, a * b)                                                            \
    COMBINE(min_##type, type, ((a < b) | (a != a)) ? a : b)                                      \
    COMBINE(max_##type, type, ((a > b) | (a != a)) ? a : b)                                      \
    COMBINE_COMPLEX(prod_complex_##type, type, ar * br - ai * bi, ar * bi + ai * br)             \
    COMBINE_COMPLEX(min_complex_##type, type, KEEPS_LEFT(<) ? ar : br, KEEPS_LEFT(<) ? ai : bi)  \
    COMBINE_COMPLEX(max_complex_##type, type, KEEPS_LEFT(>) ? ar : br, KEEPS_LEFT(>) ? ai : bi)  \
    TARGET static void NAME(divide_##type)(void *values, size_t bytes, int divisor)              \
    {                                                                                            \
        for (size_t i = 0; i < bytes / sizeof(type); i++)                                        \
            ((type *)values)[i] /= (type)divisor;                                                \
    }

#define CONVERT(name, to, from, function)                                                        \
    TARGET static void NAME(name)(void *out, const void *in, size_t bytes)                       \
    {                                                                                            \
        INDEPENDENT for (size_t i = 0; i < bytes / sizeof(float); i++)                           \
            ((to *)out)[i] = function(((const from *)in)[i]);                                    \
    }

INTEGER(8)
INTEGER(16)
INTEGER(32)
INTEGER(64)
FLOATING(float)
FLOATING(double)
COMBINE(and_bits, uint8_t, a & b)
COMBINE(or_bits, uint8_t, a | b)
COMBINE(xor_bits, uint8_t, a ^ b)
COMBINE(and_bool, uint8_t, (a != 0) & (b != 0))
COMBINE(or_bool, uint8_t, (a != 0) | (b != 0))
COMBINE(xor_bool, uint8_t, (a != 0) ^ (b != 0))
CONVERT(widen_bfloat16, float, uint16_t, from_bfloat16)
CONVERT(narrow_bfloat16, uint16_t, float, to_bfloat16)

/* The upper halves hold the exponents, and compare faster. Zero less one is the greatest of all. */
TARGET static void NAME(span)(int fields[2], const double *values, size_t count)
{
    uint32_t least = UINT32_MAX, most = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t magnitude = bits_of_double(values[i]) << 1;
        uint32_t upper = (uint32_t)(magnitude >> 32), below = (uint32_t)((magnitude - 1) >> 32);
        most = upper > most ? upper : most;
        least = below < least ? below : least;
    }
    fields[0] = (int)(least >> 21), fields[1] = (int)(most >> 21);
}

TARGET static void NAME(slice)(int64_t totals[2], double *rest, const double *values, size_t count,
                               const double rulers[2])
{
    double coarse = rulers[0], fine = rulers[1];
    uint64_t upper = 0, lower = 0;
    INDEPENDENT for (size_t i = 0; i < count; i++) {
        double first = values[i] + coarse, left = values[i] - (first - coarse);
        double second = left + fine;
        rest[i] = left - (second - fine);
        upper += bits_of_double(first), lower += bits_of_double(second);
    }
    totals[0] = (int64_t)(upper - count * bits_of_double(coarse));
    totals[1] = (int64_t)(lower - count * bits_of_double(fine));
}

#define INTEGER_ROW(sign, bits)                                                                  \
    {NAME(sum_##bits), NAME(prod_##bits), NAME(min_##sign##bits), NAME(max_##sign##bits), NULL,  \
     NAME(and_bits), NAME(or_bits), NAME(xor_bits)}
#define FLOATING_ROW(type, variant)                                                              \
    {NAME(sum_##type), UNFUSED(prod_##variant), NAME(min_##variant), NAME(max_##variant),         \
     NAME(sum_##type), NULL, NULL, NULL}

static const struct kernel_set NAME(kernels) = {
    .combine = {
        [BOOL] = {NULL, NAME(and_bool), NAME(and_bool), NAME(or_bool), NULL,
                  NAME(and_bool), NAME(or_bool), NAME(xor_bool)},
        [INT8] = INTEGER_ROW(i, 8), [UINT8] = INTEGER_ROW(u, 8),
        [INT16] = INTEGER_ROW(i, 16), [UINT16] = INTEGER_ROW(u, 16),
        [INT32] = INTEGER_ROW(i, 32), [UINT32] = INTEGER_ROW(u, 32),
        [INT64] = INTEGER_ROW(i, 64), [UINT64] = INTEGER_ROW(u, 64),
        [FLOAT16] = FLOATING_ROW(float, float), [BFLOAT16] = FLOATING_ROW(float, float),
        [FLOAT32] = FLOATING_ROW(float, float), [FLOAT64] = FLOATING_ROW(double, double),
        [COMPLEX64] = FLOATING_ROW(float, complex_float),
        [COMPLEX128] = FLOATING_ROW(double, complex_double),
    },
    .widen_float16 = WIDEN_FLOAT16, .narrow_float16 = NARROW_FLOAT16,
    .widen_bfloat16 = NAME(widen_bfloat16), .narrow_bfloat16 = NAME(narrow_bfloat16),
    .divide_float = NAME(divide_float), .divide_double = NAME(divide_double),
    .span = NAME(span), .slice = NAME(slice),
};

#undef NAME
#undef UNFUSED
#undef TARGET
