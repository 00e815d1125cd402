/* Copies a JSON string to the tape and resolves its escapes, 16 bytes at a time where it can. */
#include "json_string.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

/* So many bytes are copied at once, in the hope that none of them is special. */
enum { STRIDE = 16 };

/* The high bit of the first quote, backslash or control character, and perhaps of later bytes. */
INLINE uint64_t specials(uint64_t word) {
    const uint64_t ones = 0x0101010101010101u;
    uint64_t quotes = word ^ ones * '"', slashes = word ^ ones * '\\';
    return ((quotes - ones) | (slashes - ones) | (word - ones * ' ')) & ~word & ones * 128;
}

/* How many of the STRIDE bytes at `at` come before a quote, a backslash or a control character. */
INLINE int plain_bytes(const uint8_t *at, bool vectors) {
#ifdef __x86_64__
    if (vectors) {
        __m128i bytes = _mm_loadu_si128((const __m128i *)at);
        __m128i found = _mm_cmpeq_epi8(bytes, _mm_set1_epi8('"')) |
                        _mm_cmpeq_epi8(bytes, _mm_set1_epi8('\\')) |
                        _mm_cmpeq_epi8(bytes, _mm_min_epu8(bytes, _mm_set1_epi8(' ' - 1)));
        return __builtin_ctz(_mm_movemask_epi8(found) | 1 << STRIDE);
    }
#endif
    (void)vectors;
    uint64_t low = specials(load64(at)), high = specials(load64(at + 8));
    return low ? __builtin_ctzll(low) / 8 : high ? 8 + __builtin_ctzll(high) / 8 : STRIDE;
}

/* The code of the \uXXXX at `at`, or -1. */
INLINE int32_t code_unit(const uint8_t *at, const uint8_t *end) {
    /* Each digit's value plus one, so that any other byte comes out negative. */
    static const int8_t hex[256] = {
        ['0'] = 1, 2,  3,  4,  5,  6,          7,  8,  9,  10, ['A'] = 11,
        12,        13, 14, 15, 16, ['a'] = 11, 12, 13, 14, 15, 16,
    };
    if (end - at < 6 || at[0] != '\\' || at[1] != 'u') return -1;
    return (hex[at[2]] - 1) * 4096 | (hex[at[3]] - 1) * 256 | (hex[at[4]] - 1) * 16 |
           (hex[at[5]] - 1);
}

/* Writes a code point as UTF-8, and returns the end of what it wrote. */
INLINE uint8_t *put_utf8(uint8_t *out, uint32_t code) {
    if (code < 0x80) {
        *out++ = code;
        return out;
    }
    if (code < 0x800) {
        *out++ = 0xC0 | code >> 6;
    } else {
        if (code < 0x10000) {
            *out++ = 0xE0 | code >> 12;
        } else {
            *out++ = 0xF0 | code >> 18;
            *out++ = 0x80 | (code >> 12 & 63);
        }
        *out++ = 0x80 | (code >> 6 & 63);
    }
    *out++ = 0x80 | (code & 63);
    return out;
}

/* Reads the escape at `at` to `*out`, and returns its end, or NULL if it is not one. */
INLINE const uint8_t *unescape(const uint8_t *at, const uint8_t *end, uint8_t **out, Token *token) {
    static const uint8_t letters[256] = {
        ['"'] = '"',  ['\\'] = '\\', ['/'] = '/',  ['b'] = '\b',
        ['f'] = '\f', ['n'] = '\n',  ['r'] = '\r', ['t'] = '\t',
    };
    if (end - at >= 2 && letters[at[1]]) {
        *(*out)++ = letters[at[1]];
        return at + 2;
    }
    int32_t code = code_unit(at, end);
    if (code < 0) return NULL;
    at += 6;
    if (UNLIKELY(code >> 11 == 0xD800 >> 11)) {
        int32_t low = code < 0xDC00 ? code_unit(at, end) : -1;
        if (low >> 10 == 0xDC00 >> 10) {
            code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
            at += 6;
        } else {
            token->surrogate = true;
        }
    }
    *out = put_utf8(*out, code);
    return at;
}

/* The body of `json_string`, compiled with and without vectors. Unescaping never makes text
 * longer, so memory is reserved for a stretch of the input at a time. */
INLINE Fault read_string(Tape *tape, const uint8_t **cursor, const uint8_t *end, bool vectors) {
    enum { STRETCH = 4096 };
    Token *token = tape_add(tape, KIND_TEXT);
    const uint8_t *at = *cursor + 1, *readable = tape->readable;
    while (at < end) {
        uint8_t *out = buffer_reserve(&tape->values, STRETCH + STRIDE);
        for (const uint8_t *pause = at + MIN(end - at, STRETCH); at < pause;) {
            if (*at == '\\') {
                const uint8_t *next = unescape(at, end, &out, token);
                if (!next) return *cursor = at, NOT_JSON("a backslash begins no escape");
                at = next;
            } else if (*at == '"') {
                tape->values.size = out - tape->values.data;
                token->length = tape->values.size - token->data;
                *cursor = at + 1;
                return NULL;
            } else if (*at < ' ') {
                return *cursor = at, NOT_JSON("a string holds a raw control character");
            } else if (readable - at < STRIDE) {
                *out++ = *at++;
            } else {
                int plain;
                while (memcpy(out, at, STRIDE),
                       (plain = plain_bytes(at, vectors)) == STRIDE && pause - at >= 2 * STRIDE)
                    at += STRIDE, out += STRIDE;
                at += plain, out += plain;
            }
        }
        tape->values.size = out - tape->values.data;
    }
    return NOT_JSON("a string is not closed");
}

Fault json_string(Tape *tape, const uint8_t **cursor, const uint8_t *end) {
    return cpu.avx2 ? read_string(tape, cursor, end, true) : read_string(tape, cursor, end, false);
}
