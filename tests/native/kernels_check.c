/* Every kernel set that this processor has, against a scalar reference that shares no code with
 * them. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

enum { MOST_INPUTS = 5, HALVES = 1 << 16 };

static const size_t element_bytes[ELEMENT_COUNT] = {1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 8, 16};

/* What is being checked. */
static const char *set;
static enum element element;
static enum op op;

static void require(bool holds, const char *what, size_t index)
{
    if (!holds) {
        fprintf(stderr, "%s, element %d, op %d, index %zu: %s\n", set, element, op, index, what);
        exit(1);
    }
}

static uint64_t random_word(void)
{
    static uint64_t state;
    uint64_t word = state += 0x9e3779b97f4a7c15u;
    word = (word ^ word >> 30) * 0xbf58476d1ce4e5b9u;
    word = (word ^ word >> 27) * 0x94d049bb133111ebu;
    return word ^ word >> 31;
}

/* The 16-bit floats, from their definition */

static int fraction_bits(void) { return element == FLOAT16 ? 10 : 7; }
static int exponent_bias(void) { return element == FLOAT16 ? 15 : 127; }
static int infinite_half(void) { return (2 * exponent_bias() + 1) << fraction_bits(); }

/* Infinity comes out as the next power of two, which is where rounding puts it. */
static double magnitude_of_half(int bits)
{
    int one = 1 << fraction_bits(), exponent = bits / one, fraction = bits % one;
    return ldexp(exponent ? one + fraction : 2 * fraction,
                 exponent - exponent_bias() - fraction_bits());
}

static double value_of_half(uint16_t half)
{
    int bits = half & 0x7fff;
    double magnitude = bits > infinite_half()    ? NAN
                       : bits == infinite_half() ? INFINITY
                                                 : magnitude_of_half(bits);
    return half & 0x8000 ? -magnitude : magnitude;
}

static double rounded_to_half(double value)
{
    if (!isfinite(value) || value == 0)
        return value;
    int least = 1 - exponent_bias(), exponent = ilogb(value) > least ? ilogb(value) : least;
    double spacing = ldexp(1, exponent - fraction_bits());
    double rounded = nearbyint(value / spacing) * spacing;
    return fabs(rounded) < magnitude_of_half(infinite_half()) ? rounded : copysign(INFINITY, value);
}

/* The reference */

struct value {
    uint64_t integer;
    double real, imaginary;
};

static bool is_half(void) { return element == FLOAT16 || element == BFLOAT16; }
static bool is_double(void) { return element == FLOAT64 || element == COMPLEX128; }
static bool is_complex(void) { return element >= COMPLEX64; }
static size_t lane_bytes(void) { return element_bytes[element] / (is_complex() ? 2 : 1); }

/* A double holds enough bits that rounding it to float equals the arithmetic in float. Volatile,
 * or the compiler may vectorise and fuse the reference too. */
static double accumulated(double exact)
{
    volatile double rounded = is_double() ? exact : (float)exact;
    return rounded;
}

static double load_real(const void *from)
{
    return is_half()     ? value_of_half(*(const uint16_t *)from)
           : is_double() ? *(const double *)from
                         : *(const float *)from;
}

static struct value load(const char *array, size_t index)
{
    const char *from = array + index * element_bytes[element];
    struct value value = {0};
    if (element < FLOAT16)
        memcpy(&value.integer, from, element_bytes[element]);
    else
        value.real = load_real(from);
    if (is_complex())
        value.imaginary = load_real(from + lane_bytes());
    return value;
}

static uint64_t combine_integers(uint64_t a, uint64_t b)
{
    size_t bits = 8 * element_bytes[element];
    bool is_signed = element == INT8 || element == INT16 || element == INT32 || element == INT64;
    uint64_t sign = (uint64_t)is_signed << (bits - 1);
    if (element == BOOL)
        a = a != 0, b = b != 0;
    uint64_t result = op == OP_SUM    ? a + b
                      : op == OP_PROD ? a * b
                      : op == OP_AND  ? a & b
                      : op == OP_OR   ? a | b
                      : op == OP_XOR  ? a ^ b
                      : ((a ^ sign) < (b ^ sign)) == (op == OP_MIN) ? a : b;
    return result & UINT64_MAX >> (64 - bits);
}

static bool has_nan(struct value value) { return isnan(value.real) || isnan(value.imaginary); }

static struct value combine(struct value a, struct value b)
{
    if (element < FLOAT16)
        return (struct value){.integer = combine_integers(a.integer, b.integer)};
    if (op == OP_MIN || op == OP_MAX) {
        if (has_nan(a) || has_nan(b))
            return has_nan(a) ? a : b;
        bool is_less = a.real != b.real ? a.real < b.real : a.imaginary < b.imaginary;
        return is_less == (op == OP_MIN) ? a : b;
    }
    if (op != OP_PROD)
        return (struct value){0, accumulated(a.real + b.real),
                              accumulated(a.imaginary + b.imaginary)};
    if (!is_complex())
        return (struct value){.real = accumulated(a.real * b.real)};
    return (struct value){
        0, accumulated(accumulated(a.real * b.real) - accumulated(a.imaginary * b.imaginary)),
        accumulated(accumulated(a.real * b.imaginary) + accumulated(a.imaginary * b.real))};
}

static double finished(double total, int count)
{
    total = accumulated(op == OP_MEAN ? total / count : total);
    return is_half() ? rounded_to_half(total) : total;
}

/* NumPy leaves open which NaN comes out, and which zero wins a comparison. */
static bool is_same(double a, double b)
{
    bool either_zero = op == OP_MIN || op == OP_MAX;
    return (isnan(a) && isnan(b)) || (a == b && (either_zero || !signbit(a) == !signbit(b)));
}

static void require_fold(const char *out, const char *const *inputs, int count, size_t length)
{
    for (size_t index = 0; index < length; index++) {
        struct value total = load(inputs[0], index), got = load(out, index);
        for (int k = 1; k < count; k++)
            total = combine(total, load(inputs[k], index));
        require(got.integer == total.integer && is_same(got.real, finished(total.real, count)) &&
                    is_same(got.imaginary, finished(total.imaginary, count)),
                "differs from the reference", index);
    }
}

/* The checks */

/* Raw bits alone would seldom tie, cancel or be special. */
static void draw_lane(char *to)
{
    static const double special[] = {0.0, -0.0, 1, -1, INFINITY, -INFINITY, NAN, -NAN};
    uint64_t bits = random_word(), choice = random_word() % 4;
    double value = choice == 0 ? special[bits % 8] : (double)(int32_t)bits / 7e8;
    if (element < FLOAT16 && choice < 2)
        bits = bits % 3 - 1;
    if (element < FLOAT16 || is_half() || choice == 3)
        memcpy(to, &bits, lane_bytes());
    else if (is_double())
        *(double *)to = value;
    else
        *(float *)to = (float)value;
}

/* Ends where its allocation does, for AddressSanitizer, and starts off any vector boundary. */
static char *new_array(size_t bytes, int lanes_off)
{
    char *memory = malloc(bytes + (size_t)lanes_off * lane_bytes());
    require(memory != NULL, "out of memory", 0);
    return memory + (size_t)lanes_off * lane_bytes();
}

static void free_array(char *array, int lanes_off)
{
    free(array - (size_t)lanes_off * lane_bytes());
}

static void check_folds(const struct reducer *reducer, int count, size_t length)
{
    size_t bytes = length * element_bytes[element];
    char *arrays[MOST_INPUTS], *out = new_array(bytes, 4), *in_place = new_array(bytes, 1);
    char *prefixes = new_array((size_t)count * bytes, 1);
    const char *inputs[MOST_INPUTS];
    for (int k = 0; k < count; k++) {
        inputs[k] = arrays[k] = new_array(bytes, k + 1);
        for (size_t at = 0; at < bytes; at += lane_bytes())
            draw_lane(arrays[k] + at);
    }

    reducer_fold(reducer, out, inputs, count, bytes, count);
    require_fold(out, inputs, count, length);
    /* Ranks fold the same inputs, each perhaps over its own, and must get the same bits. */
    for (int k = 0; k < count; k++) {
        inputs[k] = memcpy(in_place, arrays[k], bytes);
        reducer_fold(reducer, in_place, inputs, count, bytes, count);
        require(memcmp(in_place, out, bytes) == 0, "other bits in place of an input", (size_t)k);
        inputs[k] = arrays[k];
    }
    reducer_prefixes(reducer, prefixes, bytes, inputs, count, bytes);
    for (int k = 0; k < count; k++)
        require_fold(prefixes + (size_t)k * bytes, inputs, k + 1, length);

    for (int k = 0; k < count; k++)
        free_array(arrays[k], k + 1);
    free_array(out, 4);
    free_array(in_place, 1);
    free_array(prefixes, 1);
}

/* Pieces of 7 take the scalar tails, and the whole table the vector loops. */
static void check_every_half(const struct reducer *reducer, size_t piece)
{
    static uint16_t halves[HALVES], narrowed[HALVES];
    static float wide[HALVES];
    for (size_t half = 0; half < HALVES; half++)
        halves[half] = (uint16_t)half;
    for (size_t start = 0; start < HALVES; start += piece) {
        size_t length = HALVES - start < piece ? HALVES - start : piece;
        reducer->widen(wide + start, halves + start, length * sizeof(float));
    }
    for (size_t half = 0; half < HALVES; half++)
        require(is_same(wide[half], value_of_half((uint16_t)half)), "widened wrongly", half);

    /* Each half itself, and the floats at and beside the tie with the next. */
    enum { EXACT, BELOW_TIE, TIE, ABOVE_TIE, POINT_COUNT };
    for (int point = EXACT; point < POINT_COUNT; point++) {
        for (int half = 0; half < HALVES && point != EXACT; half++) {
            int bits = half & 0x7fff;
            if (bits >= infinite_half())
                continue;
            float tie = (float)((magnitude_of_half(bits) + magnitude_of_half(bits + 1)) / 2);
            float near = point == TIE ? tie : nextafterf(tie, point == BELOW_TIE ? 0 : INFINITY);
            wide[half] = half & 0x8000 ? -near : near;
        }
        for (size_t start = 0; start < HALVES; start += piece) {
            size_t length = HALVES - start < piece ? HALVES - start : piece;
            reducer->narrow(narrowed + start, wide + start, length * sizeof(float));
        }
        for (size_t half = 0; half < HALVES; half++)
            require(is_same(value_of_half(narrowed[half]), rounded_to_half(wide[half])),
                    "narrowed wrongly", half);
    }
}

static bool takes_op(void)
{
    if (element >= FLOAT16)
        return op <= OP_MEAN;
    return op != OP_MEAN && !(element == BOOL && op == OP_SUM);
}

static void check_op(void)
{
    static const size_t lengths[] = {0, 1, 2, 3, 7, 8, 9, 15, 17, 31, 33, 63, 65, 127, 129, 255};
    const size_t tile = 2048 / element_bytes[element];
    struct reducer reducer;
    require(reducer_find(&reducer, element, op) == takes_op(), "wrongly taken or refused", 0);
    if (!takes_op())
        return;
    for (int count = 1; count <= MOST_INPUTS; count++) {
        for (size_t index = 0; index < sizeof lengths / sizeof *lengths; index++)
            check_folds(&reducer, count, lengths[index]);
        check_folds(&reducer, count, tile);
        check_folds(&reducer, count, 2 * tile + 1);
    }
    if (is_half() && op == OP_SUM) {
        check_every_half(&reducer, 7);
        check_every_half(&reducer, HALVES);
    }
}

int main(void)
{
    const char *sets[] = {"portable", "avx2", "avx512"};
    for (size_t index = 0; index < sizeof sets / sizeof *sets; index++) {
        if (!(set = kernels_select(sets[index])))
            continue;
        for (element = BOOL; element < ELEMENT_COUNT; element++)
            for (op = OP_SUM; op < OP_COUNT; op++)
                check_op();
        printf("%s: correct\n", set);
    }
    return 0;
}
