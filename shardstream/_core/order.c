/* Saved positions depend on what `permute` gives, so its results may never change. */
#include "order.h"

#define LARGEST_SIZE ((int64_t)1 << 62)
#define GOLDEN 0x9E3779B97F4A7C15u

/* SplitMix64's finaliser. */
INLINE uint64_t mix(uint64_t z) {
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return z ^ z >> 31;
}

/* Random bits for one half of a value in one round. The multipliers are MurmurHash3's. */
INLINE uint32_t noise(uint32_t half, uint32_t round, uint32_t first_key, uint32_t second_key) {
    uint32_t z = (half ^ (first_key + round * 0x9E3779B9u)) * 0x85EBCA6Bu;
    z = (z ^ z >> 16 ^ (second_key + round * 0x7F4A7C15u)) * 0xC2B2AE35u;
    return z ^ z >> 16;
}

enum { LANES = 256 };

/* Values on their way through Feistel networks, side by side so that the compiler can use vectors.
 * A network covers the smallest power of two that holds its size, in a low and a high half. */
typedef struct {
    size_t count;
    uint32_t most_rounds;
    uint32_t low[LANES], high[LANES], bits[LANES], first_key[LANES], second_key[LANES];
    uint64_t size[LANES];
    int64_t *out[LANES];
} Walks;

/* Narrow halves often get the same noise by chance, so they need more rounds. */
INLINE uint32_t rounds_for(uint32_t bits) { return bits <= 6 ? 32 : bits <= 12 ? 12 : 8; }

INLINE void join(Walks *walks, size_t lane, uint64_t value, uint64_t size, uint64_t key,
                 int64_t *out) {
    uint32_t bits = bit_length((size - 1) | 3);
    walks->most_rounds = MAX(walks->most_rounds, rounds_for(bits));
    walks->low[lane] = value & ((1u << bits / 2) - 1);
    walks->high[lane] = value >> bits / 2;
    walks->bits[lane] = bits;
    walks->first_key[lane] = key;
    walks->second_key[lane] = key >> 32;
    walks->size[lane] = size;
    walks->out[lane] = out;
}

/* The noise is added, since exclusive or would give only even permutations. */
INLINE void feistel(Walks *walks) {
    for (uint32_t round = 0; round < walks->most_rounds; round += 2) {
        for (size_t i = 0; i < walks->count; i++) {
            uint32_t bits = walks->bits[i], low = walks->low[i], high = walks->high[i];
            uint32_t first = walks->first_key[i], second = walks->second_key[i];
            uint32_t wanted = -(round < rounds_for(bits));
            high += noise(low, round, first, second) & wanted;
            walks->high[i] = high &= (1u << (bits + 1) / 2) - 1;
            low += noise(high, round + 1, first, second) & wanted;
            walks->low[i] = low & ((1u << bits / 2) - 1);
        }
    }
}

WITH_AVX2 static void feistel_avx2(Walks *walks) { feistel(walks); }

/* A value that lands past its size goes through its network again. */
static void finish(Walks *walks) {
    while (walks->count) {
        cpu.avx2 ? feistel_avx2(walks) : feistel(walks);
        uint8_t again[LANES];
        size_t count = 0;
        for (size_t i = 0; i < walks->count; i++) {
            uint64_t value = (uint64_t)walks->high[i] << walks->bits[i] / 2 | walks->low[i];
            *walks->out[i] = value;
            again[count] = i;
            count += value >= walks->size[i];
        }
        for (size_t lane = 0; lane < count; lane++) {
            size_t i = again[lane];
            uint64_t key = (uint64_t)walks->second_key[i] << 32 | walks->first_key[i];
            join(walks, lane, *walks->out[i], walks->size[i], key, walks->out[i]);
        }
        walks->count = count;
    }
}

bool permute(const int64_t *positions, size_t count, Shuffles shuffles, int64_t *out) {
    Walks walks;
    for (size_t i = 0; i < count;) {
        walks.most_rounds = 0;
        for (walks.count = 0; walks.count < LANES && i < count; walks.count++, i++) {
            int64_t position = positions[i], size = shuffles.sizes[i * shuffles.size_step];
            if (position < 0 || position >= size || size > LARGEST_SIZE) return false;
            uint64_t key = mix(mix(shuffles.keys[i * shuffles.key_step] + GOLDEN) + size);
            join(&walks, walks.count, position, size, key, out + i);
        }
        finish(&walks);
    }
    return true;
}

/* Searches go side by side and without branches, which shuffled values would mispredict. */
bool runs_at(const int64_t *bounds, size_t size, const int64_t *values, size_t count,
             int64_t *out) {
    for (size_t first = 0; first < count; first += LANES) {
        size_t stop = MIN(first + LANES, count);
        for (size_t i = first; i < stop; i++) {
            if (!size || values[i] < bounds[0] || values[i] >= bounds[size - 1]) return false;
            out[i] = 0;
        }
        for (size_t left = size - 1, half; (half = left / 2); left -= half)
            for (size_t i = first; i < stop; i++)
                out[i] += half & -(bounds[out[i] + half] <= values[i]);
    }
    return true;
}

bool scale(const int64_t *values, size_t count, int64_t multiplier, int64_t addend, int64_t divisor,
           int64_t *out) {
    if (multiplier < 0 || addend < 0 || divisor <= 0) return false;
    for (size_t i = 0; i < count; i++) {
        int64_t value = values[i];
        if (value < 0) return false;
        __uint128_t wide = (__uint128_t)value * (uint64_t)multiplier + (uint64_t)addend;
        wide = wide >> 64 ? wide / (uint64_t)divisor : (uint64_t)wide / (uint64_t)divisor;
        if (wide > INT64_MAX) return false;
        out[i] = wide;
    }
    return true;
}
