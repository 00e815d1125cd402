/* A dynamic header lists the lengths of its block's codes, and writes that list in a code of its
 * own, the "length code". Random bits almost never describe codes that are complete. */
#include "deflate_blocks.h"

enum { FIXED = 1, DYNAMIC = 2, END_OF_BLOCK = 256, LENGTH_SYMBOLS = 19, LONGEST = 7 };

static const uint8_t SYMBOL_ORDER[LENGTH_SYMBOLS] = {16, 17, 18, 0, 8,  7, 9,  6, 10, 5,
                                                     11, 4,  12, 3, 13, 2, 14, 1, 15};

/* How much of the 128 patterns of 7 bits three codes take, by their lengths of 3 bits each. */
#define ROW(n) n, n + 64, n + 32, n + 16, n + 8, n + 4, n + 2, n + 1
#define PLANE(n) ROW(n), ROW(n + 64), ROW(n + 32), ROW(n + 16), ROW(n + 8), ROW(n + 4), ROW(n + 2), ROW(n + 1)
static const uint8_t SHARES[512] = {PLANE(0), PLANE(64), PLANE(32), PLANE(16),
                                    PLANE(8), PLANE(4),  PLANE(2),  PLANE(1)};

/* At least 57 bits from `bit` on. */
INLINE uint64_t bits_at(const uint8_t *data, size_t bit) { return load64(data + bit / 8) >> bit % 8; }

INLINE bool has_bits(size_t size, size_t bit) { return bit / 8 + 8 <= size; }

INLINE int listed_symbols(const uint8_t *data, size_t bit) {
    return 4 + (bits_at(data, bit) >> 13 & 15);
}

/* The lengths of the length code in the header at `bit`, or 0 if that code is not complete. */
INLINE uint64_t length_code(const uint8_t *data, size_t bit) {
    uint64_t lengths = bits_at(data, bit + 17) & ((1ull << 3 * listed_symbols(data, bit)) - 1);
    int taken = 0;
    for (int shift = 0; shift < 3 * LENGTH_SYMBOLS; shift += 9)
        taken += SHARES[lengths >> shift & 511];
    return taken == 1 << LONGEST ? lengths : 0;
}

/* Fills `table` with the symbol, times 8, and the length of the code that each 7 bits begin with. */
static void fill_table(uint64_t listed, uint8_t table[1 << LONGEST]) {
    uint8_t lengths[LENGTH_SYMBOLS];
    for (int i = 0; i < LENGTH_SYMBOLS; i++) lengths[SYMBOL_ORDER[i]] = listed >> 3 * i & 7;
    for (int length = 1, code = 0; length <= LONGEST; length++, code *= 2)
        for (int symbol = 0; symbol < LENGTH_SYMBOLS; symbol++) {
            if (lengths[symbol] != length) continue;
            int reversed = 0;
            for (int i = 0; i < length; i++) reversed = reversed << 1 | (code >> i & 1);
            for (int at = reversed; at < 1 << LONGEST; at += 1 << length)
                table[at] = symbol << 3 | length;
            code++;
        }
}

int64_t deflate_header_end(const uint8_t *data, size_t size, size_t bit) {
    if (!has_bits(size, bit + 17)) return -1;
    uint64_t head = bits_at(data, bit), listed = length_code(data, bit);
    int type = head >> 1 & 3, literals = 257 + (head >> 3 & 31), distances = 1 + (head >> 8 & 31);
    if (type == FIXED) return bit + 3;
    if (type != DYNAMIC || literals > 286 || distances > 30 || !listed) return -1;
    uint8_t table[1 << LONGEST];
    fill_table(listed, table);
    bit += 17 + 3 * listed_symbols(data, bit);
    int taken[2] = {0, 0}; /* Of the patterns of 15 bits, by the literals' and distances' codes. */
    for (int count = 0, length = 0; count < literals + distances;) {
        if (!has_bits(size, bit)) return -1;
        uint64_t next = bits_at(data, bit);
        int symbol = table[next & 127] >> 3, used = table[next & 127] & 7;
        /* The symbol 16 repeats the last length, and 17 and 18 repeat 0. */
        int extra = symbol < 16 ? 0 : symbol == 18 ? 7 : symbol - 14;
        int repeats = (symbol < 16 ? 1 : symbol == 18 ? 11 : 3) + (next >> used & ((1 << extra) - 1));
        if ((symbol == 16 && !count) || count + repeats > literals + distances) return -1;
        if (symbol != 16) length = symbol < 16 ? symbol : 0;
        for (; repeats--; count++) {
            if (count == END_OF_BLOCK && !length) return -1;
            if (length && (taken[count >= literals] += 1 << (15 - length)) > 1 << 15) return -1;
        }
        bit += used + extra;
    }
    return taken[0] == 1 << 15 ? (int64_t)bit : -1;
}

int64_t find_deflate_block(const uint8_t *data, size_t size) {
    enum { STEP = 6 }; /* The bytes whose every bit has its first 13 bits within one word. */
    for (size_t at = 0; at + STEP + 16 <= size; at += STEP) {
        uint64_t word = load64(data + at);
        /* Where the bits say "not final, dynamic", and neither count of codes is too high. */
        uint64_t high = word & word >> 1 & word >> 2 & word >> 3;
        uint64_t starts = ~word & ~word >> 1 & word >> 2 & ~(high >> 4) & ~(high >> 9);
        starts &= (1ull << 8 * STEP) - (at ? 1 : 2);
        for (; starts; starts &= starts - 1) {
            size_t bit = 8 * at + __builtin_ctzll(starts);
            if (UNLIKELY(length_code(data, bit)) && deflate_header_end(data, size, bit) >= 0)
                return bit;
        }
        /* A stored block has three zero bits, and then its size and the size's complement. */
        for (size_t i = at; i < at + STEP; i++) {
            uint32_t sizes = load32(data + i + 1);
            if (UNLIKELY((uint16_t)(sizes ^ sizes >> 16) == 0xffff) && data[i] < 32) return 8 * i + 5;
        }
    }
    return -1;
}
