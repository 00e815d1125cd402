/* The two text dialects, in which each line is a record: with blank lines, and without. */
#include "line_parser.h"

#include "crc32c.h"
#include "utf8_check.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

/* A scan takes so many bytes at a time, which stay in the cache for its passes over them. */
enum { STRETCH = 8 << 10 };

static Fault parse_line(Tape *tape, const uint8_t *start, const uint8_t *stop) {
    const uint8_t *feed = memchr(start, '\n', stop - start);
    if (feed) stop = text_stop(start, feed + 1);
    tape_begin(tape, start);
    tape_refer(tape, KIND_TEXT, start, stop - start);
    return is_utf8(start, stop - start) ? NULL : NOT_UTF8;
}

static bool is_blank(const uint8_t *at, const uint8_t *stop) {
    while (at < stop && (*at == ' ' || (*at >= '\t' && *at <= '\r'))) at++;
    return at == stop;
}

#ifdef __x86_64__
/* `find_feeds` for whole blocks of 64 bytes. It notes two offsets in every block, found or not,
 * because a branch on where lines end would often be wrong. */
WITH_AVX2 static uint16_t *find_feeds_avx2(const uint8_t *data, size_t size, uint16_t *out) {
    for (size_t at = 0; at < size; at += 64) {
        __builtin_prefetch(data + at + STRETCH);
        const __m256i *block = (const __m256i *)(data + at), feed = _mm256_set1_epi8('\n');
        __m256i low = _mm256_cmpeq_epi8(_mm256_loadu_si256(block), feed);
        __m256i high = _mm256_cmpeq_epi8(_mm256_loadu_si256(block + 1), feed);
        uint64_t feeds =
            (uint32_t)_mm256_movemask_epi8(low) | (uint64_t)_mm256_movemask_epi8(high) << 32;
        uint16_t *next = out;
        out += _mm_popcnt_u64(feeds);
        do {
            for (int i = 0; i < 2; i++, feeds = _blsr_u64(feeds)) *next++ = at + _tzcnt_u64(feeds);
        } while (feeds);
    }
    return out;
}
#endif

/* Writes the offset of each line feed in a stretch, and returns the end of those. It may write two
 * more. */
static uint16_t *find_feeds(const uint8_t *data, size_t size, uint16_t *out) {
    const uint8_t *at = data;
#ifdef __x86_64__
    if (cpu.avx2) out = find_feeds_avx2(data, size - size % 64, out), at += size - size % 64;
#endif
    while ((at = memchr(at, '\n', data + size - at))) *out++ = at++ - data;
    return out;
}

/* As `scan_record`, without a tape. `valid` says that the line is known to be UTF-8. */
INLINE void add_line(Scan *scan, const uint8_t *start, const uint8_t *next, bool valid,
                     bool skip_blank) {
    size_t size = text_stop(start, next) - start;
    if (skip_blank && is_blank(start, start + size)) return;
    if (UNLIKELY(size > scan->max_record_bytes)) {
        scan_reject(scan, start, TOO_LARGE);
    } else if (UNLIKELY(!valid && !is_utf8(start, size))) {
        scan_reject(scan, start, NOT_UTF8);
    } else {
        *PUSH(&scan->starts, int64_t) = start - scan->data;
        survey_add_text(&scan->survey, size);
    }
}

/* Scans lines. UTF-8 is checked a stretch at a time, and line by line only in a stretch that
 * fails. The checksum is taken here too, while the bytes are in the CPU's cache. */
INLINE const uint8_t *scan_lines(Scan *scan, bool skip_blank) {
    const uint8_t *start = scan->data;
    uint16_t feeds[STRETCH + 2];
    scan->has_checksum = true;
    for (size_t done = 0, size = scan->end - start; done < size; done += STRETCH) {
        const uint8_t *stretch = scan->data + done;
        uint16_t *stop = find_feeds(stretch, MIN(size - done, STRETCH), feeds);
        if (stop == feeds) continue;
        size_t whole_lines = stretch + stop[-1] + 1 - start;
        bool valid = is_utf8(start, whole_lines);
        scan->checksum = crc32c(scan->checksum, start, whole_lines);
        for (uint16_t *feed = feeds; feed < stop; start = stretch + *feed++ + 1)
            add_line(scan, start, stretch + *feed + 1, valid, skip_blank);
    }
    if (!scan->final || start == scan->end) return start;
    scan->checksum = crc32c(scan->checksum, start, scan->end - start);
    add_line(scan, start, scan->end, false, skip_blank);
    return scan->end;
}

static const uint8_t *scan_all(Scan *scan) { return scan_lines(scan, false); }
static const uint8_t *scan_filled(Scan *scan) { return scan_lines(scan, true); }

const Dialect lines_dialect = {"lines", scan_all, parse_line, "", ""};
const Dialect filled_lines_dialect = {"filled lines", scan_filled, parse_line, "", ""};
