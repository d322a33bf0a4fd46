#include "exact_sum.h"

#include <float.h>
#include <limits.h>
#include <math.h>

#include "common.h"
#include "float_mode.h"
#include "halves.h"

enum {
    /* A tile stays in the first-level cache, and twice as many mantissas fit in a digit. */
    TILE_ROWS = 512,
    /* With fewer values, or more binary places between them, one at a time is faster. */
    FEWEST_SLICED = 16,
    WIDEST_SLICED = 6 * SLICE_BITS,
    /* Of values that lie further apart, this many are worth a bin for each exponent. */
    FEWEST_BINNED = 1 << 15,
    MOST_BINNED = 1 << 20,
    /* A double is its mantissa times 2^(field - BIAS), where a field of 0 counts as 1. */
    BIAS = 1075,
    NOT_FINITE = 0x7ff,
    COUNTER_BITS = 21,
};

enum special { NOT_A_NUMBER, PLUS_INFINITY, MINUS_INFINITY };

/* The values are multiples of 2^least, and smaller than 2^most. */
struct places {
    int least, most;
};

static const struct places NO_PLACES = {INT_MAX, INT_MIN};

static int place_of(int field) { return (field ? field : 1) - BIAS; }
static int digit_at(int place) { return place >> 5; }

static int64_t counter_of(enum special special) { return (int64_t)1 << special * COUNTER_BITS; }

static bool has_met(const int64_t *sum, enum special special)
{
    return *sum / counter_of(special) % (1 << COUNTER_BITS);
}

static void note_special(int64_t *sum, double value)
{
    *sum |= counter_of(isnan(value) ? NOT_A_NUMBER : value < 0 ? MINUS_INFINITY : PLUS_INFINITY);
}

static void note_specials(int64_t *sum, const double *values, size_t count)
{
    for (size_t index = 0; index < count; index++)
        if (!isfinite(values[index]))
            note_special(sum, values[index]);
}

static uint64_t mantissa_of(uint64_t bits)
{
    return bits << 12 >> 12 | (uint64_t)(bits << 1 >> 53 != 0) << 52;
}

/* Adds mantissa * 2^place, for a mantissa of at most 53 bits. */
static void deposit(int64_t *sum, int low, int64_t mantissa, int place)
{
    int64_t *digit = sum + 1 + (digit_at(place) - low);
    digit[0] += (uint32_t)((uint64_t)mantissa << (place & 31));
    digit[1] += mantissa >> (32 - (place & 31));
}

/* Leaves all but the last of the digits from 0 to 2^32 - 1. */
static void carry(int64_t *digit, const int64_t *last)
{
    for (; digit < last; digit++) {
        digit[1] += *digit >> 32;
        *digit &= UINT32_MAX;
    }
}

static void carry_within(int64_t *sum, int low, struct window used)
{
    if (used.low < used.high)
        carry(sum + 1 + (used.low - low), sum + 1 + (used.high - low));
}

static struct window window_for(struct places places)
{
    return (struct window){digit_at(places.least), digit_at(places.most) + 1};
}

/* The values as doubles, and their new count: a 64-bit integer takes two. */
static const double *load(double *tile, const char *data, int element, size_t step, size_t *count)
{
    size_t rows = *count;
#define LOAD(name, type, expression)                                                             \
    case name:                                                                                   \
        for (size_t row = 0; row < rows; row++) {                                                \
            type value = ((const type *)(const void *)data)[row * (step / sizeof(type))];        \
            tile[row] = (double)(expression);                                                    \
            if (name == INT64 || name == UINT64)                                                 \
                tile[rows + row] = (uint32_t)value;                                              \
        }                                                                                        \
        break;
    if (element == FLOAT64 && step == sizeof(double))
        return (const void *)data;
    switch (element) {
        LOAD(BOOL, uint8_t, value != 0)
        LOAD(INT8, int8_t, value)
        LOAD(UINT8, uint8_t, value)
        LOAD(INT16, int16_t, value)
        LOAD(UINT16, uint16_t, value)
        LOAD(INT32, int32_t, value)
        LOAD(UINT32, uint32_t, value)
        LOAD(INT64, int64_t, (int32_t)(value >> 32) * 0x1p32)
        LOAD(UINT64, uint64_t, (uint32_t)(value >> 32) * 0x1p32)
        LOAD(FLOAT16, uint16_t, from_float16(value))
        LOAD(BFLOAT16, uint16_t, from_bfloat16(value))
        LOAD(FLOAT32, float, value)
        LOAD(FLOAT64, double, value)
    }
    *count = element == INT64 || element == UINT64 ? 2 * rows : rows;
    return tile;
}

/* NaN and the infinities reach beyond DBL_MAX_EXP. */
static struct places places_of(const double *values, size_t count)
{
    int fields[2];
    kernels_span(fields, values, count);
    return fields[0] > fields[1] ? NO_PLACES
                                 : (struct places){place_of(fields[0]), place_of(fields[1]) + 53};
}

static void add_singly(int64_t *sum, int low, const double *values, size_t count)
{
    for (size_t index = 0; index < count; index++) {
        uint64_t bits = bits_of_double(values[index]);
        int64_t mantissa = (int64_t)mantissa_of(bits), sign = (int64_t)bits >> 63;
        if (mantissa)
            deposit(sum, low, (mantissa ^ sign) - sign, place_of((int)(bits >> 52) & NOT_FINITE));
    }
}

/* Adds upper * 2^32 + lower, in the units of a bin. */
static void empty_bin(int64_t *sum, int low, size_t bin, int64_t upper, int64_t lower)
{
    int field = (int)bin & NOT_FINITE, sign = bin > NOT_FINITE ? -1 : 1;
    if (field != NOT_FINITE) {
        deposit(sum, low, sign * lower, place_of(field));
        deposit(sum, low, sign * upper, place_of(field) + 32);
    }
}

/* Neal's large accumulator: one addition for each value, to the bin of its sign and exponent. */
static void add_in_bins(int64_t *sum, int low, const double *values, size_t count)
{
    enum { BINS = 1 << 12 };
    uint64_t bins[BINS] = {0};
    bool has_special = false;
    for (size_t index = 0; index < count; index++) {
        uint64_t bits = bits_of_double(values[index]), bin = bits >> 52;
        if (__builtin_expect(__builtin_add_overflow(bins[bin], mantissa_of(bits), &bins[bin]), 0)) {
            empty_bin(sum, low, bin, (int64_t)1 << 32, 0);
            has_special |= (bin & NOT_FINITE) == NOT_FINITE;
        }
    }
    for (size_t bin = 0; bin < BINS; bin++)
        if (bins[bin])
            empty_bin(sum, low, bin, (int64_t)(bins[bin] >> 32), (uint32_t)bins[bin]);
    if (has_special || bins[NOT_FINITE] || bins[BINS - 1])
        note_specials(sum, values, count);
}

/* Near the largest double, a ruler would overflow. */
static bool can_slice(struct places places)
{
    return places.most - (int64_t)places.least <= WIDEST_SLICED && places.most <= DBL_MAX_EXP - 3;
}

/* From the top, two slices of all values at a time. */
static void add_in_slices(int64_t *sum, int low, double *rest, const double *values, size_t count,
                          struct places places)
{
    for (int place = places.most + 1; place > places.least; values = rest) {
        int units[2];
        double rulers[2];
        int64_t totals[2];
        for (int nth = 0; nth < 2; nth++) {
            place = place - SLICE_BITS > places.least ? place - SLICE_BITS : places.least;
            units[nth] = place;
            rulers[nth] = double_of((uint64_t)(place + BIAS) << 52 | (uint64_t)1 << 51);
        }
        kernels_slice(totals, rest, values, count, rulers);
        for (int nth = 0; nth < 2; nth++) {
            deposit(sum, low, totals[nth] & UINT32_MAX, units[nth]);
            deposit(sum, low, totals[nth] >> 32, units[nth] + 32);
        }
    }
}

static struct places add_tile(int64_t *sum, int low, const char *data, int element, size_t step,
                              size_t count)
{
    double tile[2 * TILE_ROWS];
    const double *values = load(tile, data, element, step, &count);
    struct places places = places_of(values, count);
    if (places.most > DBL_MAX_EXP) { /* so the finite values do not matter */
        note_specials(sum, values, count);
        return NO_PLACES;
    }
    if (places.least > places.most)
        return places;
    if (count < FEWEST_SLICED || !can_slice(places))
        add_singly(sum, low, values, count);
    else
        add_in_slices(sum, low, tile, values, count, places);
    return places;
}

/* With no `sum`, it only finds the places. */
static struct places add_long_doubles(int64_t *sum, int low, const char *data, size_t step,
                                      size_t count)
{
    struct places places = NO_PLACES;
    for (size_t index = 0; index < count; index++) {
        long double value = *(const long double *)(const void *)(data + index * step);
        if (sum && !isfinite(value))
            note_special(sum, (double)value);
        if (!isfinite(value) || value == 0)
            continue;
        int place;
        value = frexpl(value, &place);
        places.most = place > places.most ? place : places.most;
        while (value != 0) {
            int64_t piece = (int64_t)(value = ldexpl(value, 32));
            value -= (long double)piece;
            place -= 32;
            if (sum)
                deposit(sum, low, piece, place);
        }
        places.least = place < places.least ? place : places.least;
    }
    return places;
}

struct window exact_window(const char *data, int element, size_t itemsize, size_t count)
{
    float_mode own;
    bool is_reset = float_mode_reset(&own);
    struct places all = NO_PLACES, places;
    for (size_t at = 0; at < count; at += TILE_ROWS, data += TILE_ROWS * itemsize) {
        double tile[2 * TILE_ROWS];
        size_t length = smaller(TILE_ROWS, count - at);
        if (element == LONG_DOUBLE) {
            places = add_long_doubles(NULL, 0, data, itemsize, length);
        } else {
            const double *values = load(tile, data, element, itemsize, &length);
            places = places_of(values, length);
        }
        all.least = places.least < all.least ? places.least : all.least;
        all.most = places.most > all.most ? places.most : all.most;
    }
    if (is_reset)
        float_mode_set(&own);
    return window_for(all);
}

void exact_add(int64_t *sums, struct window window, const struct table *table)
{
    float_mode own;
    bool is_reset = float_mode_reset(&own);
    size_t step = table->row_bytes;
    bool may_bin = table->element == FLOAT64 && step == sizeof(double);
    for (size_t row = 0, count; row < table->rows; row += count) {
        struct places places = NO_PLACES;
        count = smaller(TILE_ROWS, table->rows - row);
        for (size_t column = 0; column < table->columns; column++) {
            const char *data = table->data + row * step + column * table->itemsize;
            int64_t *sum = sums + column * words_in(window);
            places = table->element == LONG_DOUBLE
                         ? add_long_doubles(sum, window.low, data, step, count)
                         : add_tile(sum, window.low, data, table->element, step, count);
            carry_within(sum, window.low, window_for(places));
        }
        size_t more = smaller(round_down(table->rows - row - count, TILE_ROWS), MOST_BINNED);
        if (may_bin && !can_slice(places) && more >= FEWEST_BINNED) {
            const double *values = (const void *)table->data;
            add_in_bins(sums, window.low, values + row + count, more);
            carry_within(sums, window.low, window);
            count += more;
        }
    }
    if (is_reset)
        float_mode_set(&own);
}

/* The bits of the double nearest to these digits, none of which is negative. */
static uint64_t round_magnitude(const int64_t *first, const int64_t *last, int place)
{
    unsigned __int128 top = (uint64_t)*last;
    for (; last > first && !(top >> 64); place -= 32)
        top = top << 32 | (uint64_t)*--last;
    if (!top)
        return 0;
    int zeros = top >> 64 ? __builtin_clzll((uint64_t)(top >> 64))
                          : 64 + __builtin_clzll((uint64_t)top);
    top <<= zeros;
    while (last > first)
        top |= *--last != 0;
    int field = place - zeros + 128 - 53 + BIAS, dropped = 128 - 53 + (field < 1 ? 1 - field : 0);
    if (field >= NOT_FINITE || dropped > 128)
        return field > 0 ? (uint64_t)NOT_FINITE << 52 : 0;
    uint64_t halves = (uint64_t)(top >> (dropped - 1)), mantissa = halves >> 1;
    mantissa += halves & 1 && (mantissa & 1 || top << (129 - dropped));
    return ((uint64_t)(field < 1 ? 0 : field - 1) << 52) + mantissa;
}

double exact_round(int64_t *sum, struct window window)
{
    if (has_met(sum, NOT_A_NUMBER) || (has_met(sum, PLUS_INFINITY) && has_met(sum, MINUS_INFINITY)))
        return NAN;
    if (*sum)
        return has_met(sum, PLUS_INFINITY) ? INFINITY : -INFINITY;
    int64_t *first = sum + 1, *last = sum + words_in(window) - 1;
    carry(first, last);
    bool is_negative = *last < 0;
    if (is_negative) {
        for (int64_t *digit = first; digit <= last; digit++)
            *digit = -*digit;
        carry(first, last);
    }
    return double_of(round_magnitude(first, last, 32 * window.high) | (uint64_t)is_negative << 63);
}
