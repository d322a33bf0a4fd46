/* Conversions between float32 and the 16-bit floats, rounding to nearest even. */
#ifndef MPICOLL_HALVES_H
#define MPICOLL_HALVES_H

#include <stdint.h>

union float_bits {
    float value;
    uint32_t bits;
};

static inline float float_of(uint32_t bits) { return (union float_bits){.bits = bits}.value; }
static inline uint32_t bits_of(float value) { return (union float_bits){.value = value}.bits; }

static inline float from_bfloat16(uint16_t half) { return float_of((uint32_t)half << 16); }

static inline uint16_t to_bfloat16(float value)
{
    uint32_t bits = bits_of(value);
    uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (uint16_t)((value != value ? bits | 0x400000 : rounded) >> 16);
}

enum { EXPONENT_SHIFT = (127 - 15) << 23, SPARE_BITS = 23 - 10 };

static inline float from_float16(uint16_t half)
{
    uint32_t magnitude = half & 0x7fffu, shifted = magnitude << SPARE_BITS;
    uint32_t bits = magnitude >= 0x7c00  ? shifted | 0x7f800000
                    : magnitude >= 0x400 ? shifted + EXPONENT_SHIFT
                                         : bits_of((float)(int32_t)magnitude * 0x1p-24f);
    return float_of(bits | (half & 0x8000u) << 16);
}

static inline uint16_t to_float16(float value)
{
    uint32_t magnitude = bits_of(value) & 0x7fffffff;
    uint32_t rounded = magnitude + 0xfff + (magnitude >> SPARE_BITS & 1);
    /* Floats next to 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds. */
    uint32_t subnormal = bits_of(float_of(magnitude) + 0.5f) - bits_of(0.5f);
    uint32_t half = magnitude > 0x7f800000           ? 0x7e00
                    : magnitude >= bits_of(0x1p16f)  ? 0x7c00
                    : magnitude >= bits_of(0x1p-14f) ? (rounded - EXPONENT_SHIFT) >> SPARE_BITS
                                                     : subnormal;
    return (uint16_t)(half | (bits_of(value) >> 16 & 0x8000));
}

#endif
