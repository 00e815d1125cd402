/* A keyed permutation (a Feistel network with cycle walking), a binary search and a scaled
 * division. Saved checkpoints depend on what `permute` gives, so its results may never change. */
#include "position_math.h"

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

enum { GROUP_SIZE = 256 };

/* Values on their way through Feistel networks, side by side so that the compiler can use vectors.
 * A network covers the smallest power of two that holds its size, in a low and a high half. */
typedef struct {
    size_t count;
    uint32_t most_rounds;
    uint32_t low[GROUP_SIZE], high[GROUP_SIZE], bits[GROUP_SIZE], first_key[GROUP_SIZE],
        second_key[GROUP_SIZE];
    uint64_t size[GROUP_SIZE];
    int64_t *out[GROUP_SIZE];
} Group;

/* Narrow halves often get the same noise by chance, so they need more rounds. */
INLINE uint32_t rounds_for(uint32_t bits) { return bits <= 6 ? 32 : bits <= 12 ? 12 : 8; }

/* Loads a value, with the size and the key of its shuffle, into one slot of the group. */
INLINE void load_slot(Group *group, size_t slot, uint64_t value, uint64_t size, uint64_t key,
                      int64_t *out) {
    uint32_t bits = bit_length((size - 1) | 3);
    group->most_rounds = MAX(group->most_rounds, rounds_for(bits));
    group->low[slot] = value & ((1u << bits / 2) - 1);
    group->high[slot] = value >> bits / 2;
    group->bits[slot] = bits;
    group->first_key[slot] = key;
    group->second_key[slot] = key >> 32;
    group->size[slot] = size;
    group->out[slot] = out;
}

/* Sends every value through its network once. The noise is added, since exclusive or would give
 * only even permutations. */
INLINE void feistel(Group *group) {
    for (uint32_t round = 0; round < group->most_rounds; round += 2) {
        for (size_t i = 0; i < group->count; i++) {
            uint32_t bits = group->bits[i], low = group->low[i], high = group->high[i];
            uint32_t first = group->first_key[i], second = group->second_key[i];
            uint32_t wanted = -(round < rounds_for(bits));
            high += noise(low, round, first, second) & wanted;
            group->high[i] = high &= (1u << (bits + 1) / 2) - 1;
            low += noise(high, round + 1, first, second) & wanted;
            group->low[i] = low & ((1u << bits / 2) - 1);
        }
    }
}

WITH_AVX2 static void feistel_avx2(Group *group) { feistel(group); }

/* Permutes the group's values. One that lands past its size goes through its network again,
 * until it is in range (cycle walking). */
static void permute_group(Group *group) {
    while (group->count) {
        cpu.avx2 ? feistel_avx2(group) : feistel(group);
        uint8_t again[GROUP_SIZE];
        size_t count = 0;
        for (size_t i = 0; i < group->count; i++) {
            uint64_t value = (uint64_t)group->high[i] << group->bits[i] / 2 | group->low[i];
            *group->out[i] = value;
            again[count] = i;
            count += value >= group->size[i];
        }
        for (size_t slot = 0; slot < count; slot++) {
            size_t i = again[slot];
            uint64_t key = (uint64_t)group->second_key[i] << 32 | group->first_key[i];
            load_slot(group, slot, *group->out[i], group->size[i], key, group->out[i]);
        }
        group->count = count;
    }
}

bool permute(const int64_t *positions, size_t count, Shuffles shuffles, int64_t *out) {
    Group group;
    for (size_t i = 0; i < count;) {
        group.most_rounds = 0;
        for (group.count = 0; group.count < GROUP_SIZE && i < count; group.count++, i++) {
            int64_t position = positions[i], size = shuffles.sizes[i * shuffles.size_step];
            if (position < 0 || position >= size || size > LARGEST_SIZE) return false;
            uint64_t key = mix(mix(shuffles.keys[i * shuffles.key_step] + GOLDEN) + size);
            load_slot(&group, group.count, position, size, key, out + i);
        }
        permute_group(&group);
    }
    return true;
}

/* Searches go side by side and without branches, which shuffled values would mispredict. */
bool runs_at(const int64_t *bounds, size_t size, const int64_t *values, size_t count,
             int64_t *out) {
    for (size_t first = 0; first < count; first += GROUP_SIZE) {
        size_t stop = MIN(first + GROUP_SIZE, count);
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
