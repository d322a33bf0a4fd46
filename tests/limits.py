"""Sizes in bytes at which the engine changes its ways, as its C files have them."""

KIB = 1024

INLINE_BYTES = 32
SHARED_RIDING_BYTES = SHARED_EAGER_BYTES = 16 * KIB
RIDING_BYTES = 4 * KIB + 128
EAGER_BYTES = 4 * KIB
CHUNK_BYTES = 2048 * KIB
ROUND_BYTES = 4096 * KIB
WAVE_BYTES = 16384 * KIB
